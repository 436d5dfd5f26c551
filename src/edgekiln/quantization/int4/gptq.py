"""Rounds a matrix column by column, and lets the later columns make up for the error of the earlier ones (GPTQ)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from edgekiln.weights.quantized.codes import HADAMARD, Coded

_DAMPING = 0.1  # Calibration is small, so it is not trusted with more.
_TRIED = torch.linspace(1.12, 0.76, 16)[:, None]  # Scales, over the one that just holds a block's extremes.
_ROWS = 2048  # At a time, so that the work stays in the CPU's cache.
_HADAMARD = torch.from_numpy(HADAMARD)


@dataclass(frozen=True)
class Factor:
    """Holds the LDL factors of one block of second moments, with its columns in the order of rounding."""

    order: Tensor
    feedback: Tensor  # [i, j] is how much of column i's error column j takes over.
    left: Tensor  # What a squared error in each column costs once the later ones have made up for it.

    @classmethod
    def of(cls, moment: Tensor, block: int) -> "Factor":
        """The loudest columns go first, but a block's stay together."""
        sizes = (moment.diagonal() + 1e-30).view(-1, block)
        within = sizes.argsort(dim=1, descending=True, stable=True) + block * torch.arange(len(sizes))[:, None]
        order = within[sizes.log().mean(1).argsort(descending=True, stable=True)].flatten()
        damped = moment[order][:, order]
        damped.diagonal().mul_(1 + _DAMPING).add_(0.002 * sizes.median() + 1e-9 * sizes.max() + 1e-20)
        upper = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)
        return cls(order, upper / upper.diagonal(), upper.diagonal().square())


def column_costs(moments: Sequence[Tensor]) -> Tensor:
    """`Factor.left` for all columns, in their own order."""
    factors = (Factor.of(moment, len(_HADAMARD)) for moment in moments)
    return torch.cat([factor.left[factor.order.argsort()] for factor in factors])


def multipliers_for(weights: Sequence[Tensor], costs: Tensor) -> Tensor:
    """They even out the columns' sizes, and make costly columns somewhat larger, so that they are rounded finely."""
    sizes = sum((w / w.norm(dim=1, keepdim=True).clamp_min(1e-30)).square().sum(0) for w in weights)
    found = (sizes + 1e-12) ** 0.3 / costs**0.2
    return (found / found.median()).clamp(1 / 32, 8).half().float()


@dataclass(frozen=True)
class Transform:
    """Scales, and perhaps rotates, a layer's input.

    Its weight gets the inverse, so that their product stays as it was.
    """

    multipliers: Tensor
    is_rotated: bool

    def weight(self, weight: Tensor) -> Tensor:
        return _mixed(weight / self.multipliers) * 2 if self.is_rotated else weight / self.multipliers

    def input(self, x: Tensor) -> Tensor:
        return _mixed(x * self.multipliers) if self.is_rotated else x * self.multipliers

    def moments(self, moments: Sequence[Tensor]) -> list[Tensor]:
        parts = (Transform(own, self.is_rotated) for own in self.multipliers.split(len(moments[0])))
        return [part.input(part.input(moment).T) for moment, part in zip(moments, parts, strict=True)]


def noise(weight: Tensor, block: int | None, costs: Tensor) -> Tensor:
    """Gives the expected cost of each row's rounding: in blocks to 4 bits, or whole to 8."""
    blocks = weight.unflatten(1, (-1, block or weight.shape[1]))
    steps = _step(blocks, 2) if block else blocks.abs().amax(2) / 127
    return steps.square() @ costs.view(blocks.shape[1:]).sum(1) / 12


def in_8_bits(weight: Tensor) -> Coded:
    """Its error is too small to be worth making up for."""
    scales = _storable(weight.abs().amax(1, keepdim=True) / 126.5)
    return Coded.of((weight / scales).round_().clamp_(-127, 127).char().numpy(), scales.numpy(), 8)


def in_4_bits(weight: Tensor, moments: Sequence[Tensor], block: int) -> Coded:
    codes, scales = torch.empty_like(weight, dtype=torch.int8), weight.new_empty(len(weight), weight.shape[1] // block)
    for index, moment in enumerate(moments):
        factor = Factor.of(moment, block)
        columns = factor.order + index * len(moments[0])
        for rows in (slice(start, start + _ROWS) for start in range(0, len(weight), _ROWS)):
            found = _rounded(weight[rows, columns].T.contiguous(), factor, block)
            codes[rows, columns], scales[rows, columns[::block] // block] = (each.T for each in found)
    return Coded.of(codes.numpy(), scales.numpy(), 4)


def _rounded(columns: Tensor, factor: Factor, block: int) -> tuple[Tensor, Tensor]:
    """Each block is rounded with several scales side by side, and each row keeps the one that came out best."""
    errors, scales = torch.empty_like(columns), []
    for start in range(0, len(columns), block):
        own = slice(start, start + block)
        exact, feedback = columns[own], factor.feedback[own, own].T.contiguous()
        aims = exact.addmm(factor.feedback[:start, own].T, errors[:start])
        tried = _storable(_step(aims, 0) * _TRIED)
        missed, losses = tried.new_empty(block, *tried.shape), torch.zeros_like(tried)
        for j, cost in enumerate(factor.left[own].tolist()):
            aim = (feedback[j, :j] @ missed[:j].flatten(1)).view_as(tried).add_(aims[j])
            value = (aim / tried).round_().clamp_(-8, 7).mul_(tried)
            torch.sub(exact[j], value, out=missed[j])
            losses.addcmul_(aim.sub_(value), aim, value=cost)
        best = losses.min(0, keepdim=True).indices
        errors[own] = missed.gather(1, best.expand(block, 1, -1))[:, 0]
        scales.append(tried.gather(0, best))
    stacked = torch.cat(scales)
    return ((columns - errors) / stacked.repeat_interleave(block, 0)).round_().clamp_(-8, 7).char(), stacked


def _step(blocks: Tensor, axis: int) -> Tensor:
    return torch.maximum(blocks.amax(axis) / 7, blocks.amin(axis) / -8)


def _storable(scales: Tensor) -> Tensor:
    """XNNPACK keeps them in bf16, and Core ML in fp16, where hardware may flush a subnormal one."""
    return scales.clamp(2.0**-14, 2.0**15).bfloat16().float()


def _mixed(rows: Tensor) -> Tensor:
    return (rows.reshape(-1, len(_HADAMARD)) @ _HADAMARD).view(rows.shape)
