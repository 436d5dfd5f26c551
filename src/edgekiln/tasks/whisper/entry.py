"""Registers task `whisper`, with its keys, its gates and the models that `init` takes for one."""

from typing import Literal

from edgekiln.config.gates import Gate
from edgekiln.config.generation import Generation
from edgekiln.config.task_settings import TaskSettings
from edgekiln.registry import PartKind, TaskEntry
from edgekiln.tasks.recognition import Plan, SavedModel
from edgekiln.tasks.speech.gates import SPEECH_GATES

_IN_SHERPA = Gate(
    "sherpa_cer_increase",
    "Most that the character error rate of sherpa-onnx with a Whisper release may be above the model's.",
    fp32=0.05,
    quantized=0.05,
    is_absolute=True,
)


class Transcription(Generation):
    language: str | None = None
    """What Whisper hears, as a code such as de. Default: as its generation config says, or else it is detected."""
    task: Literal["transcribe", "translate"] | None = None
    """Whether Whisper writes in that language or in English. Default: as its generation config says."""


class Settings(TaskSettings):
    generation: Transcription = Transcription()


def recognise(saved: SavedModel) -> Plan | None:
    if saved.model_type != "whisper" or not (saved.is_for("SPEECH_SEQ_2_SEQ") or saved.is_for("")):
        return None
    decoder = {"part": "decoder", "cache_length": saved.config.get("max_target_positions", 448)}
    return Plan(
        {"task": "whisper"} | saved.generation_keys(),
        f"{saved.saved_as}.",
        "audio",
        {"encoder": {"part": "encoder"}, "decoder": decoder},
        "The cache holds the longest text of a window.",
    )


TASKS = {
    "whisper": TaskEntry(
        "edgekiln.tasks.whisper:Whisper",
        parts={"encoder": PartKind(is_fixed=True), "decoder": PartKind(fed_by="encoder", has_cache=True)},
        hosts={
            "whisper-encoder": "edgekiln.host.tasks.whisper:MelHost",
            "whisper": "edgekiln.host.tasks.whisper:WhisperHost",
        },
        settings=Settings,
        gates=(*SPEECH_GATES, _IN_SHERPA),
        recognise=recognise,
        extra="speech",
    )
}
