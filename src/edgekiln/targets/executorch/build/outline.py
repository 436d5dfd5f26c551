"""Defines an outline: what lowering needs to know of the weights, and no value that training changes."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from edgekiln.documents import Document
from edgekiln.weights.quantized.codes import Coded, Codes
from edgekiln.weights.quantized.treatments import BLOCKS, Layer
from edgekiln.weights.tensor_file import ROWS, TRANSPOSED, Spec, Weights


class Outline(Document):
    specs: dict[str, Spec]
    ties: dict[str, str]
    base_prefix: str
    indices: dict[str, Any]  # The values of those tensors in use that are not floats, such as position ids.
    layers: dict[str, Layer]
    room: int  # For the provenance, in bytes.
    end_ids: list[int] = []  # For a runtime that stops by itself.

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
        coded = (name for name, layer in outline.layers.items() if layer.treatment in BLOCKS)
        self._unread = {self.stored_name(name.removesuffix(TRANSPOSED).partition(ROWS)[0]) for name in coded}

    def _read(self, name: str) -> np.ndarray:
        dtype, shape = self._entries[name]
        if dtype != "float32":
            return np.array(self._indices.get(name, np.zeros(shape)), dtype).reshape(shape)
        if name in self._unread:  # Codes take its place, and zeros take no memory.
            return np.zeros(shape, dtype)
        noise = _generator(name).random(prod(shape), np.float32).reshape(shape)
        noise += np.float32(0.5 if len(shape) < 2 else -0.5)  # A variance must be positive.
        return noise


class PlaceholderCodes(Codes):
    """Puts seeded noise in place of each int4 layer's codes, scales and multipliers."""

    def __init__(self) -> None:
        pass

    def of(self, name: str, layer: Layer) -> Coded:
        noise, block, (rows, columns) = _generator(name.removesuffix(":lookup")), BLOCKS[layer.treatment], layer.shape
        codes = noise.integers(*((-8, 8) if block else (-127, 128)), layer.shape, np.int8)
        scales = noise.integers(128, 256, (rows, columns // (block or columns))) / 256  # Exact in bf16.
        multipliers = (
            (_generator(f"{layer.scaling}:multipliers").random(columns) + 0.5).astype(np.float16)
            if layer.scaling
            else None
        )
        return replace(Coded.of(codes, scales, 4 if block else 8), multipliers=multipliers)


def _generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))
