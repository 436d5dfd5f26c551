"""Defines a sample. The modules of this package read samples from the files that users save."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError
from edgekiln.errors import nearest as nearest
from edgekiln.errors import some as some
from edgekiln.limits import MAX_CHARACTERS as MAX_CHARACTERS
from edgekiln.store.hashes import file_md5
from edgekiln.store.hashes import files_in as files_in


@dataclass(frozen=True)
class Sample:
    file: Path
    line: int
    text: str
    reference: str | None = None  # The right output, where one is given.
    audio: Path | None = None
    values: Any = None  # An array, for a task whose input is numbers.
    files: tuple[Path, ...] = ()  # A question's images, or the file that is the sample.
    options: tuple[str, ...] = ()
    pair: str | None = None  # A second text.

    @property
    def name(self) -> str:
        """Gives the name of the sample's trial."""
        return f"line {self.line}" if self.line else self.files[0].relative_to(self.file).as_posix()

    @property
    def summary(self) -> str:
        files = [self.audio] if self.audio else self.files
        return " ".join(
            filter(None, [*(file.name for file in files), self.text, " | ".join(filter(None, self.options)), self.pair])
        )

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}" if self.line else str(self.files[0])


def score_metrics(samples: Sequence[Sample]) -> set[str]:
    return {"score", "score_drop"} if any(sample.reference is not None for sample in samples) else set()


def calibration_samples(read: Callable[[Path], list[Sample]], path: Path) -> list[Sample]:
    if not (samples := read(path)):
        raise KilnError(f"{path}: holds no samples. Add some that are like the model's real input.")
    return samples


def check_disjoint(evaluation: list[Sample], calibration: list[Sample]) -> None:
    def essence(sample: Sample) -> object:
        if sample.values is not None:
            return sample.values.tobytes()
        files = [sample.audio] if sample.audio else sample.files
        words = " ".join(unicodedata.normalize("NFC", sample.text).split())
        return words, sample.pair, sample.options, *(file_md5(file) if file.is_file() else file for file in files)

    seen = {essence(sample): sample for sample in calibration}
    for sample in evaluation:
        if twin := seen.get(essence(sample)):
            raise KilnError(
                f"{sample.place}: is also a calibration sample ({twin.place}), so it would flatter the result. "
                "Remove it from one of the two."
            )
