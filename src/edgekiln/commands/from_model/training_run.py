"""Recognises the output folder of transformers' Trainer, so that a project follows its newest checkpoint."""

import glob
from dataclasses import dataclass
from pathlib import Path

from edgekiln.errors import KilnError
from edgekiln.tasks.recognition import SavedModel
from edgekiln.weights.source import description_files

SOURCE = "source"  # The project's own copy of the config and the tokenizer, as the Trainer may delete a checkpoint.
_PATTERN = "checkpoint-*"


@dataclass(frozen=True)
class TrainingRun:
    folder: Path
    newest: Path

    @classmethod
    def at(cls, folder: Path) -> "TrainingRun | None":
        steps = {path: path.name.removeprefix("checkpoint-") for path in folder.glob(_PATTERN) if path.is_dir()}
        found = {int(step): path for path, step in steps.items() if step.isdecimal()}
        return cls(folder, found[max(found)]) if found else None

    def description(self) -> dict[str, bytes]:
        """Without a `processing_class` a Trainer saves no tokenizer, so one may lie beside the checkpoints."""
        files = description_files(self.folder) | description_files(self.newest)
        return {name: path.read_bytes() for name, path in files.items()}

    def check(self, saved: SavedModel) -> None:
        if not (saved.has_tokenizer or saved.has_processor):
            raise KilnError(
                f"{self.folder}: has neither a tokenizer nor a processor. Save yours into it with save_pretrained."
            )


def keys_for(place: str) -> dict[str, str]:
    """`place` is the run's folder, as the project names it."""
    return {"source": SOURCE, "checkpoints": f"{glob.escape(place)}/{_PATTERN}"}
