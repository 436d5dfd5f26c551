"""Writes quantized layers with the operators that XNNPACK's partitioner turns into integer kernels."""

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.nn import functional

from edgekiln.weights.rounding import IntegerMatmul, Scaled, bytes_and_nibbles

_OPS = torch.ops.quantized_decomposed


class IntegerLinear(nn.Module):
    def __init__(self, matmul: IntegerMatmul) -> None:
        super().__init__()
        self.codes, self.scales = held(matmul.weights.codes), held(matmul.weights.scales[:, 0])
        self.zeros = held(np.zeros(len(self.codes), np.int64))
        self.rotation = None if matmul.rotation is None else held(matmul.rotation)
        self.is_split = bool(len(matmul.channels))
        if self.is_split:
            # A product with one-hot rows, as XNNPACK has no gather and the delegate would be cut in two here.
            picks = (np.arange(len(matmul.keep)) == matmul.channels[:, None]).astype(np.float32)
            self.keep, self.picks, self.columns = held(matmul.keep), held(picks), held(matmul.columns)

    def forward(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        rest = x * self.keep if self.is_split else x
        if self.rotation is not None:
            blocks = rest.reshape(*x.shape[:-1], -1, len(self.rotation))
            rest = functional.linear(blocks, self.rotation).reshape(x.shape)
        # The delegate replaces this per-tensor spelling by a kernel that scales each token on its own.
        scale, zero = _OPS.choose_qparams.tensor(rest, -128, 127, 2**-12, torch.int8)
        rest = _OPS.quantize_per_tensor.tensor(rest, scale, zero, -128, 127, torch.int8)
        rest = _OPS.dequantize_per_tensor.tensor(rest, scale, zero, -128, 127, torch.int8)
        weight = _OPS.dequantize_per_channel.default(self.codes, self.scales, self.zeros, 0, -127, 127, torch.int8)
        output = functional.linear(rest, weight, bias)
        return output + functional.linear(functional.linear(x, self.picks), self.columns) if self.is_split else output


class ByteTable(nn.Module):
    def __init__(self, table: Scaled) -> None:
        super().__init__()
        self.codes, self.scales = held(table.codes), held(table.scales)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """With portable kernels alone: an app need not link the quantized ones."""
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


def held(array: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(np.ascontiguousarray(array)), requires_grad=False)
