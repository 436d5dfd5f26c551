"""Stores the weights of the int4 recipe, in the one form that onnxruntime, XNNPACK and Core ML all take.

A code is a whole number from -8 to 7, or from -127 to 127. Its scale is positive, and exact in both fp16 and bf16.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from edgekiln.errors import KilnError
from edgekiln.weights.quantized.rounding import Scaled
from edgekiln.weights.quantized.treatments import BLOCKS, Layer

# A rotated layer's input is multiplied channel by channel, and then each run of 32 channels by this matrix.
HADAMARD = reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 5) / 8
_FORMAT = {"format_version": "1"}


@dataclass(frozen=True)
class Coded:
    stored: np.ndarray  # Codes of 8 bits; or two of 4 bits in a byte, each plus 8, and the first in the low half.
    scales: np.ndarray  # float16 [rows, blocks]
    multipliers: np.ndarray | None = None  # float16 [columns], if the input is scaled.

    @classmethod
    def of(cls, codes: np.ndarray, scales: np.ndarray, bits: int) -> "Coded":
        raised = (codes + 8).view(np.uint8)
        stored = codes if bits == 8 else raised[:, ::2] | raised[:, 1::2] << 4
        return cls(np.ascontiguousarray(stored), np.ascontiguousarray(scales, np.float16))

    @property
    def bits(self) -> int:
        return 4 if self.stored.dtype == np.uint8 else 8

    def scaled(self) -> Scaled:
        codes = self.stored
        if self.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1).view(np.int8) - 8
        return Scaled(codes, self.scales.astype(np.float32))


class Codes:
    """Reads one layer at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with safe_open(path, "numpy") as file:
            if file.metadata() != _FORMAT:
                raise KilnError(f"{path}: is in a newer format than this edgekiln reads. Upgrade edgekiln.")

    def of(self, name: str, layer: Layer) -> Coded:
        """A tied table has the same codes for its lookup as for the output layer."""
        assert layer.treatment in BLOCKS
        weight = name.removesuffix(":lookup")
        with safe_open(self._path, "numpy") as file:
            multipliers = file.get_tensor(f"{layer.scaling}:multipliers") if layer.scaling else None
            return Coded(file.get_tensor(weight), file.get_tensor(f"{weight}:scales"), multipliers)


def save_codes(path: Path, weights: Mapping[str, Coded], multipliers: Mapping[str, np.ndarray]) -> None:
    tensors = {name: coded.stored for name, coded in weights.items()}
    tensors |= {f"{name}:scales": coded.scales for name, coded in weights.items()}
    save_file(tensors | {f"{name}:multipliers": values for name, values in multipliers.items()}, path, _FORMAT)
