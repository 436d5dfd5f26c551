"""Measures the input of every LayerNorm and RMSNorm in the fp32 model, and the largest value in every module."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from edgekiln.calibration.decisions import (
    CAP,
    MEASURED_OPS,
    NORM_OPS,
    SMALLEST_NORMAL,
    Calibration,
    NormDecision,
    NormRange,
)
from edgekiln.errors import KilnError
from edgekiln.graphs.modules import running_module, standardise_norms
from edgekiln.graphs.part import Batch

_MASKS_BELOW = -1e8
_NOTICEABLE_LOSS = 2e-3  # Of an attention's output: ten times what one rounding to fp16 takes.
_RAISED_PEAK, _MOST_RAISED = 2**12, 256  # A product stays eight times below the limit of an M1.
_SLICING_OPS = frozenset({"slice", "select", "narrow", "chunk", "split", "split_with_sizes", "unbind", "roll", "pad"})


def calibrate(model: nn.Module, batches: Iterable[Batch], samples: int, samples_file: Path) -> Calibration:
    standardise_norms(model)
    with torch.inference_mode(), running_module(model) as module, _Observer(module, samples_file) as observer:
        for batch in batches:
            observer.real = batch.real
            if not (batch.run(model) < math.inf).all():  # -inf is a mask.
                raise _not_finite(samples_file, "the model's output")
    # Four digits are plenty, and the same on most CPUs.
    ranges = {
        name: NormRange(absmax=float(f"{absmax:.4g}"), rms_min=float(f"{min(smallest, absmax):.4g}"))
        for name, (absmax, smallest) in observer.ranges.items()
    }
    decisions = {name: NormDecision.of(measured) for name, measured in ranges.items()}
    peaks = {name: float(f"{peak:.3g}") for name, peak in observer.peaks.items()}
    sliced = {name: float(f"{peak:.3g}") for name, peak in observer.sliced.items()}
    room = {name: _RAISED_PEAK / peak for name, (loss, peak) in observer.attention.items() if loss > _NOTICEABLE_LOSS}
    raised = {name: min(2 ** int(math.log2(factor)), _MOST_RAISED) for name, factor in room.items() if factor >= 2}
    return Calibration(
        samples=samples, cap=CAP, measurements=ranges, decisions=decisions, peaks=peaks, sliced=sliced, raised=raised
    )


class _Observer(TorchDispatchMode):
    def __init__(self, module: Callable[[], str], samples_file: Path) -> None:
        super().__init__()
        self._module, self._samples_file = module, samples_file
        self.real: torch.Tensor | None = None
        self.ranges: dict[str, tuple[float, float]] = {}
        self.peaks: dict[str, float] = {}
        self.sliced: dict[str, float] = {}
        self.attention: dict[
            str, tuple[float, float]
        ] = {}  # The share of its output that flushing takes, and its peak.
        self._weights: torch.Tensor | None = None  # The last softmax.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in NORM_OPS:
            self._observe(args[0], len(args[1]), centred=func.__name__.startswith("layer_norm"))
        result = func(*args, **(kwargs or {}))
        op = func.__name__.partition(".")[0].removesuffix("_")
        if op == "softmax":
            self._weights = result
        elif op in ("matmul", "bmm") and self._weights is not None and args[0].data_ptr() == self._weights.data_ptr():
            self._note_attention(args[0], args[1], result)
        if op in MEASURED_OPS:
            self._note_peak(self.peaks, result)
        elif op in _SLICING_OPS and not isinstance(args[0], nn.Parameter):
            self._note_peak(self.sliced, args[0])
        return result

    def _note_peak(self, peaks: dict[str, float], x: Any) -> None:
        if not (isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel()):
            return
        low, high = float(x.amin()), float(x.amax())
        if low < _MASKS_BELOW:
            low = float(x.masked_fill(x < _MASKS_BELOW, 0).amin())
        if math.isfinite(peak := max(-low, high)):
            peaks[self._module()] = max(peaks.get(self._module(), 0), peak)

    def _note_attention(self, weights: torch.Tensor, values: torch.Tensor, output: torch.Tensor) -> None:
        lost = weights.where(weights < SMALLEST_NORMAL, 0) @ values
        loss, peak = self.attention.get(self._module(), (0.0, 0.0))
        if output.any():
            loss, peak = max(loss, float(lost.norm() / output.norm())), max(peak, float(output.abs().max()))
            self.attention[self._module()] = loss, peak

    def _observe(self, x: torch.Tensor, axes: int, *, centred: bool) -> None:
        if self.real is not None and x.shape[: self.real.ndim] == self.real.shape:
            x = x[self.real]
        rows = x.flatten(-axes)
        absmax = float(rows.abs().max())
        if not math.isfinite(absmax):
            raise _not_finite(self._samples_file, f"the input of {self._module()}")
        if centred:
            rows = rows - rows.mean(-1, keepdim=True)
        rms = rows.norm(dim=-1) / math.sqrt(rows.shape[-1])
        smallest = float(torch.where(rms > 0, rms, math.inf).min())  # A zero row is exact at any scale.
        before = self.ranges.get(self._module(), (0.0, math.inf))
        self.ranges[self._module()] = (max(before[0], absmax), min(before[1], smallest))


def _not_finite(samples_file: Path, where: str) -> KilnError:
    return KilnError(f"{samples_file}: {where} is NaN or infinite in fp32. The weights have diverged; use others.")
