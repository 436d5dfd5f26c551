"""Registers task `ctc`, with its key, its gates and the models that `init` takes for one."""

from typing import Any

from edgekiln.config.task_settings import ExtraFile, TaskSettings
from edgekiln.host.files import TOKENS
from edgekiln.registry import TaskEntry
from edgekiln.tasks.recognition import Plan, SavedModel
from edgekiln.tasks.speech.gates import SPEECH_GATES


class Settings(TaskSettings):
    tokens: str | None = None
    """A CTC model's tokens.txt. Default: made from the source's vocabulary."""

    @classmethod
    def extra_files(cls, model: Any) -> list[ExtraFile]:
        return [ExtraFile("tokens", model.tokens, TOKENS, "edgekiln.host.tokens:copy_tokens")] if model.tokens else []


def recognise(saved: SavedModel) -> Plan | None:
    if not saved.is_for("CTC"):
        return None
    return Plan({"task": "ctc"}, f"{saved.saved_as}.", "audio", why_graphs="The graph takes a clip of any length.")


TASKS = {
    "ctc": TaskEntry(
        "edgekiln.tasks.ctc:WaveformCtc",
        hosts={"ctc": "edgekiln.host.tasks.ctc:SpeechHost"},
        settings=Settings,
        gates=SPEECH_GATES,
        recognise=recognise,
        targets=("onnx",),  # sherpa-onnx loads nothing else.
        extra="speech",
    )
}
