"""Calibrates the activations around each convolution, and finds those that can stay integer from one to the next.

Channels differ widely in size, and an integer kernel has one range for all. So each channel is divided by a number,
which the weights on both sides absorb. ReLU, max pooling and sums let such divisors through, so all tensors that these
connect, such as a residual stream, must have the same.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from edgekiln.calibration.codings import Extremes, choose_codings
from edgekiln.graphs.graph import leaves
from edgekiln.quantization.layers import Call, Intercept
from edgekiln.tasks.task import Batch
from edgekiln.weights.quantized.treatments import Coding, Static
from edgekiln.weights.quantized.vectors import packed

_ROLES = {"batch_norm": "norm", "relu": "relu", "relu6": "clip", "hardtanh": "clip", "add": "add", "iadd": "add"}
_ROLES |= {"max_pool1d": "pool", "max_pool2d": "pool"}

_End = tuple[str, str]  # A layer, and "input" or "output".


@dataclass(frozen=True)
class Calibrated:
    static: Static
    gain: np.ndarray  # By which the batch norm multiplies each channel.


def calibrate(model: nn.Module, batches: Iterable[Batch]) -> dict[str, Calibrated]:
    found = _Ranges()
    for batch in batches:
        batch.prepare(model)
        with torch.inference_mode(), _Flow(model) as flow:
            batch.run(model)
        found.add(flow.steps)
    return found.calibrated()


@dataclass(eq=False)
class _Step:
    """A tensor of one run."""

    role: str
    sources: list["_Step | None"]
    spatial_axes: int
    ends: np.ndarray  # The lowest and the highest value of each channel.
    readers: list["_Step | None"] = field(default_factory=list)
    layer: str = ""  # This and the next two are a convolution's.
    input_ends: np.ndarray | None = None
    input_means: np.ndarray | None = None


class _Flow(Intercept):
    """Follows each convolution's output for as long as an integer kernel could."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, self._convolve)
        self.steps: list[_Step] = []
        self._made = WeakIdKeyDictionary()

    def _convolve(self, call: Call, x: Tensor) -> Tensor:
        if call.kind != "conv":
            return self.other(call.apply, (x, call.weight), {})
        output, axes = call.apply(x, call.weight), call.weight.ndim - 2
        step = self._note(output, "conv", [self._made.get(x)], axes)
        step.layer, step.input_ends, step.input_means = call.layer, _ends(x, axes), _rows(x, axes).mean(1).numpy()
        return output

    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        given = [x for x in leaves([args, kwargs]) if isinstance(x, Tensor)]
        result, read = func(*args, **kwargs), [step for x in given if (step := self._made.get(x))]
        if not read or not any(isinstance(x, Tensor) for x in leaves(result)):
            return result
        role = _ROLES.get(getattr(func, "__name__", "").strip("_"), "")
        is_sum = len(read) == 2 and all(x.shape == result.shape for x in given) if role == "add" else True
        if role and is_sum and isinstance(result, Tensor) and result.ndim > read[0].spatial_axes:
            self._note(result, role, list(read), read[0].spatial_axes)
        else:
            for step in read:
                step.readers.append(None)
            if isinstance(result, Tensor) and result in self._made:  # It was changed in place.
                del self._made[result]
        return result

    def _note(self, tensor: Tensor, role: str, sources: list[_Step | None], spatial_axes: int) -> _Step:
        step = self._made[tensor] = _Step(role, sources, spatial_axes, _ends(tensor, spatial_axes))
        for source in filter(None, sources):
            source.readers.append(step)
        self.steps.append(step)
        return step


class _Ranges:
    def __init__(self) -> None:
        self._ends: dict[_End, Extremes] = defaultdict(Extremes)
        self._groups: dict[_End, _End] = {}  # Towards the one that stands for all that have the same divisors.
        self._clipped: set[_End] = set()  # A clip at 6 lets no divisor through.
        self._same: dict[str, _End] = {}  # The output that is a layer's input, as it is or pooled.
        self._means: dict[str, list[np.ndarray]] = defaultdict(list)
        self._gains: dict[str, np.ndarray] = {}
        self._with_norm: set[str] = set()
        self._sharing: set[str] = set()

    def add(self, steps: list[_Step]) -> None:
        streams: dict[_Step | None, _End] = {}
        unchanged: dict[_Step | None, _End] = {}
        for step in steps:
            first = step.sources[0]
            if step.role == "conv":
                self._add_input(step, streams.get(first), unchanged.get(first))
                last = self._add_output(step)
                streams[last] = unchanged[last] = step.layer, "output"
            elif step.role in ("relu", "pool", "add") and all(source in streams for source in step.sources):
                self._join(streams[first], streams[step.sources[-1]])
                streams[step] = streams[first]
                unchanged |= {step: unchanged[first]} if step.role == "pool" and first in unchanged else {}

    def calibrated(self) -> dict[str, Calibrated]:
        members = defaultdict(list)
        for end in self._ends:
            members[self._group(end)].append(end)
        codings: dict[_End, Coding] = {}
        for ends in members.values():
            ranges = [self._ends[end] for end in ends]
            codings |= zip(ends, choose_codings(ranges, is_clipped=not self._clipped.isdisjoint(ends)), strict=True)
        return {
            layer: Calibrated(
                Static(
                    input=codings[self._same.get(layer, (layer, "input"))],
                    output=codings[layer, "output"],
                    means=packed(np.mean(means, 0)),
                    has_norm=layer in self._with_norm,
                    shares_input=layer in self._sharing,
                ),
                self._gains[layer],
            )
            for layer, means in self._means.items()
        }

    def _add_input(self, step: _Step, stream: _End | None, same: _End | None) -> None:
        assert step.input_ends is not None and step.input_means is not None
        is_first_call = step.layer not in self._means
        self._ends[step.layer, "input"].add(step.input_ends)
        self._means[step.layer].append(step.input_means)
        if stream:
            self._join((step.layer, "input"), stream)
            self._sharing.add(step.layer)
        if same and is_first_call:
            self._same[step.layer] = same
        elif same != self._same.get(step.layer):  # A layer that is used in several places.
            self._same.pop(step.layer, None)

    def _add_output(self, step: _Step) -> _Step:
        def only_reader(of: _Step, *roles: str) -> _Step:
            reader = of.readers[0] if len(of.readers) == 1 else None
            return reader if reader and reader.role in roles else of

        normed = only_reader(step, "norm")
        last = only_reader(normed, "relu", "clip")
        self._with_norm |= {step.layer} if normed is not step else set()
        self._clipped |= {(step.layer, "output")} if last.role == "clip" else set()
        after, before = (np.maximum(np.ptp(each.ends, axis=0), 1e-20) for each in (normed, step))
        self._gains[step.layer] = after / before
        self._ends[step.layer, "output"].add(last.ends)
        return last

    def _group(self, end: _End) -> _End:
        return self._group(self._groups[end]) if end in self._groups else end

    def _join(self, one: _End, other: _End) -> None:
        if self._group(one) != self._group(other):
            self._groups[self._group(one)] = self._group(other)


def _rows(x: Tensor, spatial_axes: int) -> Tensor:
    return x.movedim(-1 - spatial_axes, 0).flatten(1)


def _ends(x: Tensor, spatial_axes: int) -> np.ndarray:
    rows = _rows(x, spatial_axes)
    return torch.stack([rows.amin(1), rows.amax(1)]).numpy()
