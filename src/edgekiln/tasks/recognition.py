"""Holds what a task's entry needs to recognise a saved model, for `edgekiln init --model`."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from edgekiln.documents import read_json
from edgekiln.errors import KilnError

SampleKind = Literal[
    "texts", "prompts", "chats", "documents", "questions", "hypotheses", "images", "boxes", "masks", "captions", "audio"
]

BY_ITS_LIBRARY, BY_ITS_CLASS, AS_A_LAST_RESORT = 2, 1, 0  # How surely a task has recognised a model.


class NoTask(Exception):
    """Its message says why no task takes the model."""


@dataclass
class Plan:
    """Holds the project that a task proposes for a model."""

    model: dict[str, Any]  # Its keys in config.yaml.
    why: str
    samples: SampleKind
    graphs: dict[str, dict[str, Any]] = field(default_factory=lambda: {"encoder": {}})
    why_graphs: str = "The input has one size, so there are no buckets."
    static: dict[str, dict[str, Any]] = field(default_factory=dict)  # In their place, for a target that needs buckets.
    recipe: str | None = None  # In place of each target's first, where the target has it.
    attention: Literal["plain", "capped"] | None = None  # What a runtime's kernel must do, if one can run the model.
    if_paired: dict[str, Any] = field(default_factory=dict)  # Further keys, if the user's samples have second texts.
    takes_labels: bool = False  # Whether a text sample's `label` is scored.
    folders_are_labels: bool = True  # They are none for a model that gives values, even if named by numbers.
    certainty: int = BY_ITS_CLASS


@dataclass
class SavedModel:
    """A folder as transformers or timm saves it, of which only the small files need be there."""

    folder: Path
    adapter: Path | None = None

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    @property
    def model_type(self) -> str:
        return self.config.get("model_type") or ""

    @property
    def class_name(self) -> str:
        return next(iter(self.config.get("architectures") or self._classes("")), "")

    @property
    def saved_as(self) -> str:
        return f"It was saved as {self.class_name}"

    def is_for(self, use: str) -> bool:
        """Says whether it was saved as transformers' class for a use such as CAUSAL_LM. "" is the bare model."""
        return self.class_name in self._classes(f"FOR_{use}_" if use else "")

    @property
    def has_tokenizer(self) -> bool:
        return any(self.folder.glob("*token*.json")) or any(self.folder.glob("vocab.*"))

    @property
    def takes_images(self) -> bool:
        texts = (path.read_text("utf-8") for path in self.folder.glob("*processor_config.json"))
        return any("image_processor" in text or "image_mean" in text for text in texts)

    @property
    def has_processor(self) -> bool:
        return self.takes_images or (self.folder / "preprocessor_config.json").exists()

    @property
    def takes_only_text(self) -> bool:
        return self.has_tokenizer and not self.has_processor

    @property
    def token_limit(self) -> int:
        positions = self.config.get("max_position_embeddings") or self.config.get("n_positions") or 0
        if any(name in self.model_type for name in ("roberta", "mpnet", "camembert")):
            positions -= self.config.get("pad_token_id", 1) + 1  # They count positions from after the padding id.
        given = read_json(self.folder / "tokenizer_config.json").get("model_max_length")
        return int(min(size for size in (positions, given or 0, 10**6) if size > 0))

    def generation_keys(self, *, has_beams: bool = False) -> dict[str, Any]:
        """Gives the keys that override those generation settings which the task's host does not apply."""
        from edgekiln.tasks.generation.config import not_applied

        try:
            overrides = not_applied(self.folder, has_beams=has_beams)
        except KilnError:
            return {}  # The build says what is wrong with the file.
        return {"generation": {"overrides": overrides}} if overrides else {}

    def _classes(self, mapping: str) -> list[str]:
        from transformers.models.auto import modeling_auto

        known = getattr(modeling_auto, f"MODEL_{mapping}MAPPING_NAMES").get(self.model_type, ())
        return [known] if isinstance(known, str) else list(known)


def usual_buckets(longest: int) -> list[int]:
    return [size for size in (32, 128) if size < longest] + [longest]
