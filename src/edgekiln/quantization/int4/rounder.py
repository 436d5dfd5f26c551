"""Decides which inputs are transformed and how many bits each weight gets, and rounds the model a layer at a time."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from edgekiln.errors import KilnError, some
from edgekiln.progress import progress
from edgekiln.quantization.allocation import Option, allocate
from edgekiln.quantization.int4 import gptq
from edgekiln.quantization.int4.statistics import Input, gather, layers_of
from edgekiln.tasks.generation.continuations import continued
from edgekiln.tasks.generation.language_model import LanguageModel
from edgekiln.tasks.load import load_task
from edgekiln.tasks.samples import calibration_samples
from edgekiln.weights.modules import fill, state
from edgekiln.weights.quantized.bands import banded
from edgekiln.weights.quantized.codes import HADAMARD, Coded, save_codes
from edgekiln.weights.quantized.treatments import BLOCKS, Decisions, Layer, Treatment
from edgekiln.weights.tensor_file import ROWS, Weights

log = logging.getLogger(__name__)

_LOOKUP = ":lookup"
# Each takes time at every token, a rotation far more, so the least useful are left out once this share is won.
_SCALED_GAIN, _ROTATED_GAIN = 0.98, 0.75
_AS_GOOD = 1.1  # An earlier allocation is kept while its expected KL is within this of a fresh one's.
_ONE_TARGET = 0.3  # The weight of an error that only XNNPACK makes, as it rounds a token with one scale.
_GRAPH_BYTES, _GRAPH_SHARE = 8000, 0.02  # Kept free for each layer's operators, and at most of the whole budget.

Options = Mapping[Treatment, Option]  # Each has its bytes, and the KL divergence that it is expected to add.
Alternative = tuple[gptq.Transform | None, dict[str, Options]]  # What is done to an input, and its readers' options.
Alternatives = Mapping[str, list[Alternative]]  # Of each input: as it is, scaled, and rotated too.


@dataclass(frozen=True)
class _Plan:
    transforms: dict[str, gptq.Transform]
    options: dict[str, Options]
    treatments: Mapping[str, Treatment] = field(default_factory=dict)

    @classmethod
    def of(cls, chosen: Mapping[str, Alternative]) -> "_Plan":
        options = {name: own for _, each in chosen.values() for name, own in each.items()}
        return cls({first: transform for first, (transform, _) in chosen.items() if transform}, options)

    @property
    def total(self) -> Option:
        taken = [self.options[name][treatment] for name, treatment in self.treatments.items()]
        return Option(sum(each.cost for each in taken), sum(each.error for each in taken))


class Rounder:
    def __init__(self, inputs: Mapping[str, Path], task: dict[str, Any], budget_mb: float | None, tokens: int) -> None:
        loaded = load_task(inputs["source"], **task)
        assert isinstance(loaded, LanguageModel)
        self._weights, samples = Weights(inputs["weights"]), calibration_samples(loaded.samples, inputs["samples"])
        model = banded(fill(loaded.build(), self._weights))
        self._found = layers_of(loaded, model)
        self._shapes = {name.removesuffix(_LOOKUP): shape for name, shape in self._found.shapes.items()}
        if all(shape[1] % len(HADAMARD) for shape in self._shapes.values()):
            raise KilnError(
                f"config.yaml: {type(model).__name__} has no layer whose inputs divide into blocks of 32. Use int8."
            )
        whole = sum(
            tensor.numel() for tensor in {id(x): x for name, x in state(model).items() if ROWS not in name}.values()
        )
        self._untouched = whole - sum(map(prod, self._shapes.values()))
        with torch.no_grad():
            beside = 4 * self._untouched + sum(t.nbytes for t in loaded.positions(model, loaded.sizes.cache).values())
        self._budget = self._for_codes(budget_mb, beside)
        self._earlier = self._read(inputs["start_from"]) if "start_from" in inputs else None
        gather(self._found, loaded, model, continued(loaded, model, samples, tokens))

    @torch.no_grad()
    def round(self, codes: Path) -> Decisions:
        """The model is gone by now, and each weight is read when its turn comes."""
        alternatives = {
            first: self._alternatives(given) for first, given in progress(list(self._inputs()), "Weighing layers")
        }
        method: Literal["search", "reused"]
        plan, method = self._planned(alternatives), "search"
        if (earlier := self._carried_over(alternatives)) and self._is_as_good(earlier, plan):
            plan, method = earlier, "reused"
        chosen, transforms, coded = plan.treatments, plan.transforms, dict[str, Coded]()
        scalings = {name: first for first in transforms for name in self._found.inputs[first].readers}
        for first, given in progress(list(self._inputs()), "Rounding layers"):
            own = transforms.get(first)
            moments = own.moments(given.moments) if own else given.moments
            for name in given.readers:
                weight, block = own.weight(self._weight(name)) if own else self._weight(name), BLOCKS[chosen[name]]
                coded[name] = gptq.in_4_bits(weight, moments, block) if block else gptq.in_8_bits(weight)
        save_codes(codes, coded, {first: own.multipliers.half().numpy() for first, own in transforms.items()})
        layers = {
            name: Layer(
                kind="lookup" if name.endswith(_LOOKUP) else "linear",
                shape=shape,
                treatment=chosen[name.removesuffix(_LOOKUP)],
                scaling=scalings.get(name),
                is_rotated=name in scalings and transforms[scalings[name]].is_rotated,
            )
            for name, shape in self._found.shapes.items()
        }
        if self._untouched > sum(map(prod, self._shapes.values())) / 2:
            log.warning("%d million weights are in layers that int4 cannot round.", self._untouched // 1e6)
        return Decisions(target="all", recipe="int4", method=method, untouched=self._untouched, layers=layers)

    def _for_codes(self, budget_mb: float | None, beside: int) -> float:
        sizes = {name: {t: bytes_of(shape, t) for t in treatments_for(shape)} for name, shape in self._shapes.items()}
        if budget_mb is None:
            return sum(
                own["int8_row"] if ROWS in name else own.get("int4_32", own["int8_row"]) for name, own in sizes.items()
            )
        beside += sum(4 * self._shapes[first][1] for first in self._found.inputs)  # Their multipliers.
        least, graphs = sum(min(own.values()) for own in sizes.values()) + beside, _GRAPH_BYTES * len(sizes)
        if budget_mb * 1e6 < least:
            raise KilnError(
                f"config.yaml: `budget_mb` is {budget_mb:g}, but this model takes {least / 1e6 + 0.005:.2f} MB with "
                "every layer at its smallest. Raise it."
            )
        return budget_mb * 1e6 - beside - min(graphs, _GRAPH_SHARE * budget_mb * 1e6)

    def _inputs(self) -> Iterator[tuple[str, Input]]:
        """A table that is only looked up has no input, so no column can make up for another."""
        yield from self._found.inputs.items()
        for name, (_, width) in self._shapes.items():
            if name not in self._found.shapes:
                yield name, Input([torch.eye(width)], [name])

    def _read(self, path: Path) -> dict[str, Layer] | None:
        earlier = Decisions.load(path)
        if earlier.recipe != "int4":  # It is for the graph's other artifacts.
            return None
        fits = {name: x.shape for name, x in earlier.layers.items() if x.treatment in treatments_for(x.shape)}
        if differing := [name for name in fits | self._found.shapes if fits.get(name) != self._found.shapes.get(name)]:
            raise KilnError(
                f"{path}: its layers and this graph's differ in {some(differing)}. Copy it again from results/int4/."
            )
        return {name.removesuffix(_LOOKUP): layer for name, layer in earlier.layers.items()}

    def _carried_over(self, alternatives: Alternatives) -> _Plan | None:
        """Keeps the earlier choices. The multipliers and the codes are this checkpoint's own."""
        if not (layers := self._earlier):
            return None
        forms = {first: bool(layers[first].scaling) + layers[first].is_rotated for first in alternatives}
        plan = _Plan.of({first: each[min(forms[first], len(each) - 1)] for first, each in alternatives.items()})
        return replace(plan, treatments={name: layer.treatment for name, layer in layers.items()})

    def _is_as_good(self, earlier: _Plan, fresh: _Plan) -> bool:
        return earlier.total.cost <= max(self._budget, fresh.total.cost) and (
            earlier.total.error <= _AS_GOOD * fresh.total.error
        )

    def _planned(self, alternatives: Alternatives) -> _Plan:
        """Transforms the inputs that gain most from it, and spends the budget."""
        errors = {
            first: [sum(own["int4_32"].error for own in options.values()) for _, options in each]
            for first, each in alternatives.items()
            if each[1:]
        }
        inputs = self._found.inputs
        scaled = _best(
            {first: each[0] - each[1] + _ONE_TARGET * inputs[first].rounding_kl for first, each in errors.items()},
            _SCALED_GAIN,
        )
        rotated = _best({first: each[first in scaled] - each[2] for first, each in errors.items()}, _ROTATED_GAIN)
        forms = {first: 2 if first in rotated else int(first in scaled) for first in alternatives}
        plan = _Plan.of({first: each[forms[first]] for first, each in alternatives.items()})
        return replace(plan, treatments=allocate(plan.options, self._budget))

    def _alternatives(self, given: Input) -> list[Alternative]:
        """Gives the readers' options with the input as it is and, where that is possible, scaled and rotated."""
        weights = {name: self._weight(name) for name in given.readers}
        total = sum(float(moment.trace()) for moment in given.moments) or 1.0
        fits = self._shapes[given.readers[0]][1] % len(HADAMARD) == 0
        costs = gptq.column_costs(given.moments) if fits else torch.cat([each.diagonal() for each in given.moments])
        forms: list[Alternative] = [
            (None, {name: self._options(name, weight, costs / total) for name, weight in weights.items()})
        ]
        if fits and not any(name + _LOOKUP in self._found.shapes for name in weights):
            multipliers = gptq.multipliers_for(list(weights.values()), costs)
            for own in (gptq.Transform(multipliers, is_rotated) for is_rotated in (False, True)):
                left = gptq.column_costs(own.moments(given.moments)) if own.is_rotated else costs * multipliers**2
                forms.append(
                    (own, {name: self._options(name, own.weight(w), left / total) for name, w in weights.items()})
                )
        return forms

    def _options(self, name: str, weight: Tensor, costs: Tensor) -> Options:
        uses = [(name, costs), (name + _LOOKUP, torch.full_like(costs, 1 / len(costs)))]
        importance, shape = self._found.importance, self._shapes[name]

        def error(treatment: Treatment) -> float:
            return sum(
                float(importance[use] @ gptq.noise(weight, BLOCKS[treatment], own))
                for use, own in uses
                if use in importance
            )

        return {treatment: Option(bytes_of(shape, treatment), error(treatment)) for treatment in treatments_for(shape)}

    def _weight(self, name: str) -> Tensor:
        return torch.from_numpy(self._weights.checked(name, self._shapes[name]))


def _best(gains: Mapping[str, float], share: float) -> set[str]:
    """Chooses the fewest names that bring this share of what there is to gain."""
    found, wanted = set(), share * sum(max(gain, 0) for gain in gains.values())
    for name in sorted(gains, key=gains.__getitem__, reverse=True):
        if wanted > 0:
            found.add(name)
            wanted -= gains[name]
    return found


def treatments_for(shape: tuple[int, ...]) -> list[Treatment]:
    return [treatment for treatment, block in BLOCKS.items() if shape[1] % (block or 1) == 0]


def bytes_of(shape: tuple[int, ...], treatment: Treatment) -> int:
    (rows, columns), block = shape, BLOCKS[treatment]
    return rows * (columns // 2 + 2 * columns // block) if block else rows * (columns + 4)
