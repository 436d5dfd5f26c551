"""Estimates how much each treatment of each layer would move the model's output."""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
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
from edgekiln.quantization.simulate import before_and_after_rounding, restored, treated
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
    layers = [Layer.of(call.kind, call.weight.shape, t, outliers, static, smoothing) for t in _TREATMENTS[call.kind]]
    errors = _expected_errors(_joined(uses), layers) if call.kind == "linear" else _met_errors(uses, layers, calibrated)
    outputs = 0 if call.kind == "lookup" else sum(use.gradient.numel() for use in uses)
    return LayerSensitivity(
        kind=call.kind,
        shape=list(call.weight.shape),
        outliers=outliers,
        # Three digits are plenty, and the same on most CPUs.
        errors={layer.treatment: float(f"{error:.3g}") for layer, error in zip(layers, errors, strict=True)},
        work=outputs * call.weight[0].numel(),
        static=static,
        smoothing=smoothing,
    )


def _met_errors(uses: list[_Use], layers: Sequence[Layer], calibrated: Calibrated | None) -> Iterator[float]:
    """Runs a convolution or a lookup under each treatment."""
    weight = uses[0].call.weight
    # A weight's error is the same at all places of a convolution's output, so there it adds up.
    summed = tuple(range(2 - weight.ndim, 0)) or (-1,)
    exact = [use.call.apply(_wide(use.x), weight) for use in uses]
    for layer in layers:
        run, pairs = treated(weight, layer), zip(uses, exact, strict=True)
        moves = ((run(use.call, _wide(use.x)) - y).mul_(use.gradient).sum(summed) for use, y in pairs)
        error = sum(float(move.square().sum()) for move in moves)
        yield error + (_output_rounding(uses, calibrated, summed) if calibrated and layer.static else 0)


def _expected_errors(use: _Use, layers: Sequence[Layer]) -> Iterator[float]:
    """Averages a linear layer's error over all the ways that the roundings might fall.

    A few tokens carry most of it, so any one way is luck. And so two matrix products serve all the treatments.
    """
    weight, squares = use.call.weight.detach(), use.gradient.square()
    by_input, by_weight = use.gradient @ weight, squares.T @ use.x.square()
    for layer in layers:
        if layer.treatment not in INTEGER_MATMULS:
            yield float((restored(weight, layer.treatment) - weight).square_().mul_(by_weight).sum())
            continue
        matmul = IntegerMatmul.of(weight.numpy(), layer)
        exact, rounded = before_and_after_rounding(matmul, use.x)
        of_inputs = _in_the_inputs_terms(matmul, rounded.sub_(exact)).mul_(by_input).square_().sum()
        variances = torch.from_numpy(matmul.weights.scales[:, 0]).square() / 12
        yield float(of_inputs + (squares @ variances) @ exact.square_().sum(-1))


def _in_the_inputs_terms(matmul: IntegerMatmul, error: torch.Tensor) -> torch.Tensor:
    """Undoes the rotation and the multipliers, which came before the rounding. Float channels have no error."""
    if (rotation := matmul.rotation) is not None:
        error = (error.reshape(-1, len(rotation)) @ torch.from_numpy(rotation / len(rotation))).reshape(error.shape)
    return error.mul_(torch.from_numpy(matmul.keep).reciprocal().nan_to_num(posinf=0))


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
