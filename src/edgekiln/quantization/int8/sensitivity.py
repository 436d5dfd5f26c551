"""Estimates how much each treatment of each layer would move the model's output."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from edgekiln.errors import KilnError
from edgekiln.progress import progress
from edgekiln.quantization.int8.activations import Calibrated, calibrate
from edgekiln.quantization.int8.smoothing import Reader, prepared
from edgekiln.quantization.layers import Call, Intercept
from edgekiln.quantization.probing import probed_gradients
from edgekiln.quantization.simulate import before_and_after_rounding, treated
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.task import Batch, Task
from edgekiln.weights.quantized.rounding import IntegerMatmul
from edgekiln.weights.quantized.static_convolution import scale_and_zero
from edgekiln.weights.quantized.treatments import (
    INTEGER_MATMULS,
    Kind,
    Layer,
    LayerSensitivity,
    Sensitivity,
    Smoothing,
    Treatment,
)
from edgekiln.weights.quantized.vectors import unpacked

_TREATMENTS: dict[Kind, tuple[Treatment, ...]] = {
    "linear": ("channelwise", "blockwise", *INTEGER_MATMULS, "lut6", "lut4"),
    "conv": ("static", "channelwise", "lut6", "lut4"),
    "lookup": ("channelwise", "blockwise", "int12", "lut6", "lut4"),
}
_SAMPLES_AN_EDGE = 3  # Edge trials are judged apart, so the few shortest count for much.
_KEPT_BYTES = 1.2e9  # Samples are read, in a fixed shuffle, until their activations take this much.


@dataclass(frozen=True)
class _Use:
    call: Call
    x: torch.Tensor
    gradient: torch.Tensor  # Of the probed output, by this layer's output.
    first_reader: str  # The first layer that read the same tensor, as a query's is for the key and the value.


def analyse(task: Task, model: nn.Module, samples: Sequence[Sample]) -> Sensitivity:
    uses: dict[str, list[_Use]] = defaultdict(list)
    generator, kept, count = torch.Generator().manual_seed(0), 0, 0
    for sample in progress(random.Random(0).sample(samples, len(samples)), "Probing the model"):
        for use in (use for batch in task.batches([sample]) for use in _probe(model, batch, generator, sample)):
            uses[use.call.layer].append(use)
            kept += use.x.nbytes + use.gradient.nbytes
        count += 1
        if kept > _KEPT_BYTES:
            break
    for batch in islice(cycle(task.shortest(samples)), count // _SAMPLES_AN_EDGE):
        with suppress(KilnError, RuntimeError):  # A model may give nothing for so little. The gate reports that.
            for use in _probe(model, batch, generator, samples[0]):
                uses[use.call.layer].append(use)
    has_convolutions = any(each[0].call.kind == "conv" for each in uses.values())
    batches = (batch for sample in progress(samples, "Calibrating activations") for batch in task.batches([sample]))
    calibrated = calibrate(model, batches) if has_convolutions else {}
    with torch.no_grad():
        inputs, names = _prepared_inputs(uses), progress(list(uses), "Ranking layers")
        layers = {name: _assess(uses.pop(name), calibrated.get(name), *inputs.get(name, ([], None))) for name in names}
    ranked = sorted(layers, key=lambda name: -layers[name].errors.get("integer", layers[name].errors["channelwise"]))
    return Sensitivity(samples=count, layers={name: layers[name] for name in ranked})


def _probe(model: nn.Module, batch: Batch, generator: torch.Generator, sample: Sample) -> list[_Use]:
    seen: list[tuple[Call, torch.Tensor, torch.Tensor]] = []
    readers, firsts = WeakIdKeyDictionary(), list[str]()

    def watch(call: Call, x: torch.Tensor) -> torch.Tensor:
        output = call.apply(x, call.weight)
        # The model may go on to change the output in place, but it cannot reach this.
        nudge = torch.zeros_like(output, requires_grad=True)
        seen.append((call, _narrow(x.detach()), nudge))
        firsts.append(readers.setdefault(x, call.layer) if call.kind == "linear" else call.layer)
        return output + nudge

    batch.prepare(model)
    with torch.enable_grad(), Intercept(model, watch):
        output = batch.run(model)
    if not seen:
        return []
    if not output.requires_grad or not output.isfinite().all():
        raise KilnError(
            f"{sample.place}: the model's output is not finite, or has no gradient, so its layers cannot be ranked. "
            "Check the weights, and remove any no_grad() or detach() from its forward pass."
        )
    gradients = probed_gradients([output], [nudge for *_, nudge in seen], generator)
    # Gates take the mean of errors, not of their squares. This keeps one unstable sample from deciding everything.
    total = sum(_rough_error(call, x, gradient) for (call, x, _), gradient in zip(seen, gradients, strict=True))
    weight = total**-0.25 if total else 1.0
    found = zip(seen, gradients, firsts, strict=True)
    return [_Use(call, x, _narrow(gradient * weight), first) for (call, x, _), gradient, first in found]


def _rough_error(call: Call, x: torch.Tensor, gradient: torch.Tensor) -> float:
    if call.kind != "linear":
        return 0.0
    return float((gradient.square().sum(-1) * x.float().square().sum(-1)).sum() * call.weight[:64].square().mean())


def _prepared_inputs(uses: Mapping[str, list[_Use]]) -> dict[str, tuple[list[int], Smoothing]]:
    siblings = defaultdict(list)
    for name, own in uses.items():
        if own[0].call.kind == "linear":
            siblings[own[0].first_reader].append(name)
    found: dict[str, tuple[list[int], Smoothing]] = {}
    for names in siblings.values():
        joined = (_joined(uses[name]) for name in names)
        found |= dict.fromkeys(names, prepared(Reader(use.call.weight, use.x, use.gradient) for use in joined))
    return found


def _assess(
    uses: list[_Use], calibrated: Calibrated | None, outliers: list[int], smoothing: Smoothing | None
) -> LayerSensitivity:
    call, static = uses[0].call, calibrated.static if calibrated else None
    # A weight's error is the same at all places of a convolution's output, so there it adds up.
    summed = tuple(range(2 - call.weight.ndim, 0)) or (-1,)
    uses = [_joined(uses)] if call.kind == "linear" else uses
    exact = [use.call.apply(_wide(use.x), call.weight) for use in uses]
    errors: dict[Treatment, float] = {}
    for treatment in _TREATMENTS[call.kind]:
        layer = Layer.of(call.kind, call.weight.shape, treatment, outliers, static, smoothing)
        if treatment in INTEGER_MATMULS:
            error = _expected_error(uses[0], IntegerMatmul.of(call.weight.detach().numpy(), layer))
        else:
            run, pairs = treated(call.weight, layer), zip(uses, exact, strict=True)
            moves = ((run(use.call, _wide(use.x)) - y).mul_(use.gradient).sum(summed) for use, y in pairs)
            error = sum(float(move.square().sum()) for move in moves)
        error += _output_rounding(uses, calibrated, summed) if calibrated and treatment == "static" else 0
        errors[treatment] = float(f"{error:.3g}")  # Three digits are plenty, and the same on most CPUs.
    shape = list(call.weight.shape)
    work = 0 if call.kind == "lookup" else sum(y.numel() for y in exact) * call.weight[0].numel()
    return LayerSensitivity(
        kind=call.kind, shape=shape, outliers=outliers, errors=errors, work=work, static=static, smoothing=smoothing
    )


def _expected_error(use: _Use, matmul: IntegerMatmul) -> float:
    """Averages the error over all the ways that the roundings might fall.

    A few tokens carry most of it, so any one way is luck.
    """
    exact, rounded = before_and_after_rounding(matmul, use.x)
    of_inputs = (use.gradient @ torch.from_numpy(matmul.weights.restored())).mul_(rounded - exact).square_().sum()
    variances = torch.from_numpy(matmul.weights.scales[:, 0]).square() / 12
    return float(of_inputs + (use.gradient.square() @ variances) @ exact.square().sum(-1))


def _output_rounding(uses: list[_Use], calibrated: Calibrated, spatial: tuple[int, ...]) -> float:
    """Estimates the error of rounding the output, as uniform noise of one step's width."""
    coding = calibrated.static.output
    steps = torch.from_numpy(scale_and_zero(coding)[0] * unpacked(coding.divisors) / calibrated.gain)
    return sum(float((_wide(use.gradient).square().sum(spatial).sqrt() * steps).square().sum()) for use in uses) / 12


def _joined(uses: list[_Use]) -> _Use:
    """Joins all of a linear layer's rows, for one matrix product."""
    return replace(uses[0], x=_rows([use.x for use in uses]), gradient=_rows([use.gradient for use in uses]))


def _rows(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors]).float()


def _narrow(tensor: torch.Tensor) -> torch.Tensor:
    """Halves a tensor's memory. The rounding is in the exact run too, so it is not counted as a treatment's error."""
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
