"""Writes quantized layers with the operators that XNNPACK's partitioner turns into integer kernels."""

import numpy as np
import torch
from torch import nn
from torch.ao.quantization.fx import _decomposed  # noqa: F401  Importing it registers the operators.
from torch.nn import functional

from edgekiln.weights.quantized.codes import Coded
from edgekiln.weights.quantized.rounding import IntegerMatmul, Scaled, bytes_and_nibbles

_OPS = torch.ops.quantized_decomposed


class IntegerLinear(nn.Module):
    """The caller applies the matmul's `Transform`, which layers may share, and adds its offsets to the bias."""

    def __init__(self, matmul: IntegerMatmul) -> None:
        super().__init__()
        self.matmul = matmul
        self.codes, self.scales = held(matmul.weights.codes), held(matmul.weights.scales[:, 0])
        self.zeros = held(np.zeros(len(self.codes), np.int64))
        if len(matmul.channels):
            # A product with one-hot rows, as XNNPACK has no gather and the delegate would be cut in two here.
            picks = (np.arange(len(matmul.keep)) == matmul.channels[:, None]).astype(np.float32)
            self.picks, self.columns = held(picks), held(matmul.columns)

    def forward(self, transformed: torch.Tensor, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
        weight = _OPS.dequantize_per_channel.default(self.codes, self.scales, self.zeros, 0, -127, 127, torch.int8)
        output = functional.linear(_in_8_bits(transformed), weight, bias)
        if len(self.matmul.channels):
            return output + functional.linear(functional.linear(x, self.picks), self.columns)
        return output


class CodedLinear(nn.Module):
    """Computes a linear layer of the int4 recipe."""

    def __init__(self, coded: Coded) -> None:
        super().__init__()
        weights, self.bits, self._packed = coded.scaled(), coded.bits, coded.stored
        self.codes, self.scales = held(weights.codes), held(weights.scales if self.bits == 4 else weights.scales[:, 0])
        self.zeros = held(np.zeros(self.scales.shape, np.int8 if self.bits == 4 else np.int64))

    def as_stored(self) -> dict[str, torch.Tensor]:
        """Gives the parameters that XNNPACK's serializer narrows, as it writes them."""
        return {"codes": torch.from_numpy(self._packed), "scales": self.scales.bfloat16()} if self.bits == 4 else {}

    def forward(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        given, block = (self.codes, self.scales, self.zeros), self.codes.shape[1] // self.scales[0].numel()
        if self.bits == 4:
            weight = _OPS.dequantize_per_channel_group.default(*given, -8, 7, torch.int8, block, torch.float32)
        else:
            weight = _OPS.dequantize_per_channel.default(*given, 0, -127, 127, torch.int8)
        return functional.linear(_in_8_bits(x), weight, bias)


class Transform(nn.Module):
    """Prepares a linear layer's input for rounding. `rotation` is symmetric, and mixes each block of its size."""

    def __init__(self, multipliers: np.ndarray, rotation: np.ndarray | None, means: np.ndarray | None = None) -> None:
        super().__init__()
        self.multipliers = held(multipliers.astype(np.float32))
        self.rotation, self.means = (None if each is None else held(each) for each in (rotation, means))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scaled = (x if self.means is None else x - self.means) * self.multipliers
        if self.rotation is None:
            return scaled
        blocks = scaled.reshape(*x.shape[:-1], len(self.multipliers) // len(self.rotation), len(self.rotation))
        return functional.linear(blocks, self.rotation).reshape(x.shape)


class CodedTable(nn.Module):
    """Its tensors have the bytes that XNNPACK stores for a tied output layer, so that the file can hold them once."""

    def __init__(self, coded: Coded) -> None:
        super().__init__()
        scales, self.bits, self.codes = torch.from_numpy(coded.scales).float(), coded.bits, held(coded.stored)
        self.scales = nn.Parameter(scales.bfloat16() if self.bits == 4 else scales, requires_grad=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        codes, scales = (functional.embedding(ids, table).float() for table in (self.codes, self.scales))
        if self.bits == 4:
            high = (codes / 16).floor()
            codes = torch.stack([codes - high * 16, high], -1).flatten(-2) - 8
        return (codes.unflatten(-1, (self.scales.shape[1], -1)) * scales[..., None]).flatten(-2)


class ByteTable(nn.Module):
    def __init__(self, table: Scaled) -> None:
        super().__init__()
        self.codes, self.scales = held(table.codes), held(table.scales)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Looks rows up with portable kernels alone, so that an app need not link the quantized ones."""
        codes, scales = (functional.embedding(ids, table) for table in (self.codes, self.scales))
        blocks = codes.float().reshape(*scales.shape, -1) * scales[..., None]
        return blocks.reshape(codes.shape)


class TwelveBitTable(nn.Module):
    def __init__(self, table: Scaled) -> None:
        super().__init__()
        self.upper, self.lower, self.scales = map(held, (*bytes_and_nibbles(table.codes), table.scales))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        upper, pairs, scales = (functional.embedding(ids, t).float() for t in (self.upper, self.lower, self.scales))
        first = (pairs / 16).floor()
        return (upper * 16 + torch.cat([first, pairs - first * 16], -1)[..., : upper.shape[-1]]) * scales


def _in_8_bits(x: torch.Tensor) -> torch.Tensor:
    """The delegate replaces this per-tensor spelling by a kernel that scales each token on its own."""
    scale, zero = _OPS.choose_qparams.tensor(x, -128, 127, 2**-12, torch.int8)
    x = _OPS.quantize_per_tensor.tensor(x, scale, zero, -128, 127, torch.int8)
    return _OPS.dequantize_per_tensor.tensor(x, scale, zero, -128, 127, torch.int8)


def held(array: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(np.ascontiguousarray(array)), requires_grad=False)
