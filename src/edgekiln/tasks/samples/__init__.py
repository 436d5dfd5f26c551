"""Defines a sample. The modules of this package read samples from the files that users save."""

import hashlib
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError
from edgekiln.store.hashes import file_md5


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
    def essence(self) -> tuple[object, ...]:
        """Two samples with the same are the same input, wherever they stand and however they were saved."""
        if self.values is not None:
            return (self.values.tobytes(),)
        files = [self.audio] if self.audio else self.files
        words = " ".join(unicodedata.normalize("NFC", self.text).split())
        return words, self.pair, self.options, *(file_md5(file) if file.is_file() else file for file in files)

    @property
    def id(self) -> str:
        """Tells the sample, with its label, from any other in the history of a release."""
        return hashlib.sha256(repr((self.text, self.essence, self.reference)).encode()).hexdigest()[:12]

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}" if self.line else str(self.files[0])


def calibration_samples(read: Callable[[Path], list[Sample]], path: Path) -> list[Sample]:
    if not (samples := read(path)):
        raise KilnError(f"{path}: holds no samples. Add some that are like the model's real input.")
    return samples


def check_disjoint(evaluation: list[Sample], calibration: list[Sample]) -> None:
    seen = {sample.essence: sample for sample in calibration}
    for sample in evaluation:
        if twin := seen.get(sample.essence):
            raise KilnError(
                f"{sample.place}: is also a calibration sample ({twin.place}), so it would flatter the result. "
                "Remove it from one of the two."
            )
