"""Defines an outline: what lowering needs to know of the weights, and no value that training changes."""

import zlib
from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from edgekiln.documents import Document
from edgekiln.weights.quantized.treatments import Layer
from edgekiln.weights.tensor_file import TRANSPOSED, Spec, Weights


class Outline(Document):
    specs: dict[str, Spec]
    ties: dict[str, str]
    base_prefix: str
    indices: dict[str, Any]  # The values of those tensors in use that are not floats, such as position ids.
    layers: dict[str, Layer]
    room: int  # For the provenance, in bytes.

    @classmethod
    def of(cls, weights: Weights, used: Iterable[str], layers: Mapping[str, Layer], room: int) -> "Outline":
        stored = {weights.stored_name(name.removesuffix(TRANSPOSED)) or "" for name in used}
        stored |= {weights.ties.get(name, name) for name in stored}
        specs = weights.specs
        indices = {name: weights[name].tolist() for name in specs if name in stored and specs[name][0] != "float32"}
        fields: dict[str, Any] = {"ties": weights.ties, "base_prefix": weights.base_prefix}
        return cls(specs=specs, indices=indices, layers=dict(layers), room=room, **fields)


class Placeholders(Weights):
    """Puts seeded noise in place of each float tensor, by which it can be found again in the program."""

    def __init__(self, outline: Outline, path: Path) -> None:
        self.path, self.ties, self.base_prefix = path, outline.ties, outline.base_prefix
        self._entries, self._indices = outline.specs, outline.indices

    def __getitem__(self, name: str) -> np.ndarray:
        spelt = self.stored_name(name) or name
        dtype, shape = self._entries[name := self.ties.get(spelt, spelt)]
        if dtype != "float32":
            return np.array(self._indices.get(name, np.zeros(shape)), dtype).reshape(shape)
        noise = np.random.default_rng(zlib.crc32(name.encode())).random(prod(shape), np.float32).reshape(shape)
        noise += np.float32(0.5 if len(shape) < 2 else -0.5)  # A variance must be positive.
        return noise
