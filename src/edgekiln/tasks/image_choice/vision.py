"""Implements part `vision`, in which an image's patches become its tokens."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgekiln.errors import KilnError
from edgekiln.graphs.part import Part
from edgekiln.host.files import HOST_FILE
from edgekiln.host.tasks.image_choice import Processed
from edgekiln.host.tasks.image_choice.vision import POSITIONS, ROTARY, VisionFile, check_budget, tiles
from edgekiln.tasks.image_choice.base import VisionLanguage, blamed_on, image_features, key_mask
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.span import Span
from edgekiln.tasks.task import Trial
from edgekiln.weights.modules import fill
from edgekiln.weights.tensor_file import Weights


class Vision(VisionLanguage):
    def __init__(self, whole: VisionLanguage) -> None:
        super().__init__(whole.source)
        self._whole, self.choice, self.ignored_fields = whole, whole.choice, whole.ignored_fields

    def build(self) -> nn.Module:
        return self._whole.build()

    @property
    def length_unit(self) -> int:
        return self.architecture.merge**2

    def part(self, model: nn.Module, name: str, length: int) -> Part:
        if length % self.length_unit:
            raise KilnError(
                f"config.yaml: {self.length_unit} patches make one token, so {length} cannot be a budget. "
                f"Use multiples of {self.length_unit} as the vision graph's `buckets`."
            )
        architecture = self.architecture
        weight, rotary = architecture.patch_layer(model).weight, architecture.vision_rotary(model)
        widths = {"patches": weight.shape[1:].numel(), "positions": len(weight)}
        widths |= {} if rotary is None else dict.fromkeys(("cos", "sin"), rotary.shape[1])
        inputs = {key: torch.zeros(1, length, width) for key, width in widths.items()}
        inputs["key_valid"] = torch.ones(1, length)

        def forward(patches: Tensor, positions: Tensor, key_valid: Tensor, **rotary: Tensor) -> dict[str, Tensor]:
            x = architecture.embed(model, patches) + positions
            return {"features": architecture.tower(model, x, key_mask(key_valid), **rotary)}

        return Part(forward, inputs, axes=dict.fromkeys(inputs, ("", "length")))

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        return self.part(model, name, 3 * self.length_unit)

    def samples(self, path: Path) -> list[Sample]:
        """Gives each image of the questions once."""
        first: dict[Path, Sample] = {}
        for sample in super().samples(path):
            for file in sample.files:
                first.setdefault(file, replace(sample, text="", options=("", ""), files=(file,)))
        return list(first.values())

    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        for sample in samples:
            processed = self.processed(sample)
            largest = max(tiles(processed, self._patch, self.architecture.merge), key=lambda tile: len(tile.patches))
            with blamed_on(sample):
                check_budget(largest, lengths[-1])
            function = f"L{next(length for length in lengths if length >= len(largest.patches))}"
            yield Trial(
                f"{sample.name}, {sample.files[0].name}",
                function,
                partial(_reference, processed),
                partial(_encode, processed, None),
            )
        if samples:
            yield from self._edges(processed, lengths)

    def golden_trials(self, span: Span, folder: Path) -> list[Trial]:
        return [trial for trial in self._edges(self.own_question(), span.buckets) if trial.golden]

    def _edges(self, processed: Processed, lengths: Sequence[int]) -> Iterator[Trial]:
        for length in lengths:
            # The fullest image, and a small one with junk behind it.
            for patches in dict.fromkeys((length, min(4 * self.length_unit, max(length // 2, self.length_unit)))):
                made = self.architecture.resized(processed, patches // self.length_unit * self.length_unit)
                reference, run = partial(_reference, made), partial(_encode, made, length)
                yield Trial(f"up to {patches} patches", f"L{length}", reference, run, True, patches == length)

    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        assert tables
        folder.mkdir()
        architecture, model = self.architecture, fill(self.build(), tables)
        table = architecture.position_table(model).numpy()
        np.save(folder / POSITIONS, table.reshape(math.isqrt(len(table)), -1, table.shape[1]))
        if (rotary := architecture.vision_rotary(model)) is not None:
            np.save(folder / ROTARY, rotary)
        settings = VisionFile(
            host="vision", patch=self._patch, merge=architecture.merge, positions=architecture.positions
        )
        settings.save(folder / HOST_FILE)

    @property
    def _patch(self) -> int:
        return self.config.vision_config.patch_size


def _reference(processed: Processed, model: nn.Module) -> np.ndarray:
    return torch.cat(list(image_features(model, processed).pooler_output)).numpy()


def _encode(processed: Processed, length: int | None, host: Any) -> np.ndarray:
    return np.concatenate([host.run(tile, length, junk=bool(length)) for tile in host.tiles(processed)])
