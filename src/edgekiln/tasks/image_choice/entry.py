"""Registers task `image-choice`, with the keys that say how a model is asked and how its answer is read."""

from pathlib import Path
from string import Formatter, ascii_uppercase
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from edgekiln.config.section import Section
from edgekiln.config.task_settings import ExtraFile, TaskSettings
from edgekiln.registry import PartKind, TaskEntry
from edgekiln.tasks.recognition import NoTask, SavedModel


class Turn(Section):
    role: Literal["user", "assistant"]
    """Who speaks."""
    content: str
    """What is said."""


class Choice(Section):
    template: str = "{question}\nChoices:\n{options}\nAnswer with the letter."
    """The user's message. {options} becomes one line for each, behind its label."""
    system: str | None = None
    """A system turn, in front of every question."""
    history: list[Turn] = []
    """Earlier turns, which come between that and the question."""
    template_options: dict[str, Any] = {}
    """Switches of the model's chat template. Default: enable_thinking is false, where the template has it."""
    answer_prefix: str = ""
    """The beginning of the model's answer, which the label follows."""
    labels: Annotated[list[str], Field(min_length=2)] = list(ascii_uppercase)
    """What the options are called, in order. Each must be one token, unless `readout` is set."""
    readout: str | None = None
    """A .npy matrix, or a .safetensors file of `weight` and perhaps `bias`, with a row for each option."""
    temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    """The scores are divided by this before the softmax."""
    processor: dict[str, Any] = {}
    """Settings for the model's image processor, such as do_image_splitting or size."""

    @field_validator("labels", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        return (
            (value.replace(",", " ").split() if {",", " "} & set(value) else list(value))
            if isinstance(value, str)
            else value
        )

    @field_validator("labels")
    @classmethod
    def _distinct(cls, value: list[str]) -> list[str]:
        if len(set(value)) < len(value):
            raise ValueError("a label comes twice. Give each option its own.")
        return value

    @field_validator("template")
    @classmethod
    def _has_both(cls, value: str) -> str:
        if {name for _, name, _, _ in Formatter().parse(value) if name is not None} != {"question", "options"}:
            raise ValueError("it needs {question} and {options}, and no other field. Double any other brace.")
        return value


class Settings(TaskSettings):
    choice: Choice = Choice()
    """How an image-choice model is asked."""

    @classmethod
    def extra_files(cls, model: Any) -> list[ExtraFile]:
        given = model.choice.readout
        return [ExtraFile("readout", given, f"readout{Path(given).suffix.lower()}")] if given else []


def recognise(saved: SavedModel) -> None:
    """A question's wording and options are the user's to choose, so `init` only points the way."""
    if saved.has_processor and saved.is_for("IMAGE_TEXT_TO_TEXT"):
        raise NoTask(
            f"no task gives the outputs of a {saved.class_name}; for questions about images, see docs/image-choice.md"
        )


TASKS = {
    "image-choice": TaskEntry(
        "edgekiln.tasks.image_choice:ImageChoice",
        parts={
            "vision": PartKind(has_tables=True, needs_buckets=True, fp32_by_default=True),
            "text": PartKind(fed_by="vision", has_tables=True, needs_buckets=True),
        },
        hosts={
            "vision": "edgekiln.host.tasks.image_choice.vision:VisionHost",
            "image-choice": "edgekiln.host.tasks.image_choice:ChoiceHost",
        },
        settings=Settings,
        recognise=recognise,
    )
}
