"""Knows which layers an artifact has, and what a target offers for each."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf, prod
from pathlib import Path
from typing import Any

import torch

from edgekiln.errors import KilnError, some
from edgekiln.graphs.capture.dynamic import interface_of
from edgekiln.graphs.graph import Graph
from edgekiln.graphs.rewrites.batch_norms import folded_weights
from edgekiln.quantization.decide import Planner
from edgekiln.quantization.int8 import smoothing
from edgekiln.quantization.int8.candidates import candidates, saved_bytes
from edgekiln.quantization.int8.sensitivity import analyse
from edgekiln.quantization.layers import Call, Intercept
from edgekiln.quantization.search import Candidate, Gate
from edgekiln.store.hashes import size_of
from edgekiln.tasks.load import load_task
from edgekiln.tasks.samples import Sample, calibration_samples
from edgekiln.tasks.span import Span
from edgekiln.weights.modules import fill, state
from edgekiln.weights.quantized.treatments import Decisions, Kind, Layer, Prices, Sensitivity, Treatment, layer_name
from edgekiln.weights.tensor_file import TRANSPOSED, Weights

log = logging.getLogger(__name__)

_FOR_WEIGHTS = 0.98  # Of an artifact's size; the rest is its graphs.


@dataclass(frozen=True)
class Settings:
    task: dict[str, Any]
    target: str
    recipe: str
    prices: Prices
    plain: Mapping[Kind, Treatment]
    # The rest is for a search.
    span: dict[str, Any] | None = None
    gates: Mapping[str, float] = field(default_factory=dict)
    gate_kinds: object = None  # It is only here for the key.
    margin: float = 1.0


class LayerPlanner(Planner):
    """Its choice is a `Layer` for each layer's name."""

    def __init__(self, inputs: Mapping[str, Path], settings: Settings, gate_for: Callable[..., Gate]) -> None:
        """`gate_for` takes the task, the model, the trials, and the settings' gates and margin."""
        self._inputs, self._settings, self._gate_for = inputs, settings, gate_for
        self._task = load_task(inputs["source"], **settings.task)
        self._weights = Weights(inputs["weights"])
        self._model = fill(self._task.build(), self._weights)
        self._samples: Sequence[Sample] = calibration_samples(self._task.samples, inputs["samples"])
        if not any(kind in settings.prices for kind, _ in self._present.values()):
            raise KilnError(
                f"config.yaml: {type(self._model).__name__} has no layer that {settings.target} can quantize "
                f"({some(settings.prices)} layers of 16 by 16 or more), so {settings.recipe} would change nothing. "
                "Use a float recipe."
            )
        whole, gates = 4 * self._weight_count, settings.gates
        beside = size_of(inputs["host"]) if "host" in inputs else 0
        allowed = min(gates.get("size_ratio", inf) * whole, gates.get("size_mb", inf) * 1e6 - beside)
        self.to_save = whole - allowed * _FOR_WEIGHTS

    @cached_property
    def gate(self) -> Gate | None:
        settings = self._settings
        if settings.span is None:
            return None
        # A calibration text may be longer than the artifact takes.
        trials = Span(**settings.span).trials(self._task, self._samples, truncate=True)
        return self._gate_for(self._task, self._model, trials, settings.gates, settings.margin)

    def read(self, path: Path) -> dict[str, Layer]:
        layers, prices = Decisions.load(path).layers, self._settings.prices
        expected = {name: layer for name, layer in self._present.items() if layer[0] in prices}
        if not any(layer.kind == "conv" for layer in layers.values()) and "channelwise" not in prices.get("conv", ()):
            # ExecuTorch's first decisions had no convolutions.
            layers |= {name: Layer.of(*each, "float") for name, each in expected.items() if each[0] == "conv"}
        given = {name: (layer.kind, layer.shape) for name, layer in layers.items()}
        fix = "Copy it again from a search for this graph and target."
        if differing := [name for name in expected | given if expected.get(name) != given.get(name)]:
            raise KilnError(f"{path}: its layers and this graph's differ in {some(differing)}. {fix}")
        for name, layer in layers.items():
            if layer.treatment not in prices[layer.kind]:
                offered = some(prices[layer.kind], 9)
                raise KilnError(f"{path}: {name} is '{layer.treatment}', but this recipe has {offered}. {fix}")
            if (layer.treatment == "static") != bool(layer.static):
                if not layer.static:
                    raise KilnError(f"{path}: {name} is 'static', but has no ranges. {fix}")
                layers[name] = layer.model_copy(update={"static": None})
            channels = set(layer.float_channels)
            if len(channels) < len(layer.float_channels) or not channels <= set(range(layer.shape[1])):
                raise KilnError(f"{path}: the float_channels of {name} repeat, or are not among its inputs. {fix}")
            if layer.smoothing and not smoothing.fits(layer.smoothing, layer.shape[1]):
                raise KilnError(f"{path}: the smoothing of {name} is damaged, or is another layer's. {fix}")
        return layers

    def carried_over(self, earlier: dict[str, Layer]) -> dict[str, Layer] | None:
        saved = sum(saved_bytes(layer, self._settings.prices) for layer in earlier.values())
        return earlier if saved >= self.to_save else None

    def plain(self) -> dict[str, Layer]:
        plain = self._settings.plain
        return {
            name: Layer.of(kind, shape, plain[kind]) for name, (kind, shape) in self._present.items() if kind in plain
        }

    def candidates(self) -> list[Candidate]:
        ranked = {name: layer for name, layer in self._sensitivity().layers.items() if name in self._present}
        return candidates(ranked, self._settings.prices)

    def stored(self, choice: dict[str, Layer], **how: Any) -> Decisions:
        target, recipe = self._settings.target, self._settings.recipe
        untouched = max(self._weight_count - sum(prod(layer.shape) for layer in choice.values()), 0)
        if how["method"] != "plain" and untouched > self._weight_count / 3:
            share = untouched / self._weight_count
            log.warning("%.0f%% of the weights are in layers that %s cannot quantize.", 100 * share, target)
        return Decisions(target=target, recipe=recipe, untouched=untouched, layers=choice, **how)

    @cached_property
    def _weight_count(self) -> int:
        if self._graph:
            return sum(prod(self._graph.types[name].shape) for name in self._graph.constants())
        tensors = state(self._model)
        return sum(tensors[name].numel() for name in {name for _, name in self._uses})

    @cached_property
    def _graph(self) -> Graph | None:
        return Graph.load(self._inputs["graph"]) if "graph" in self._inputs else None

    @cached_property
    def _uses(self) -> list[tuple[str, str]]:
        """Gives each operator of the artifact that reads a weight, with that weight."""
        if (graph := self._graph) is None:
            uses = interface_of(self._inputs["dynamic"]).uses
        else:
            # Only a static convolution can take a weight with a norm folded into it.
            names = graph.weights | (folded_weights(graph) if "static" in self._settings.prices.get("conv", ()) else {})
            uses = [(node.op, names[name]) for node in graph.body() for name in node.inputs if name in names]
        return [(op, self._weights.first_name(weight)) for op, weight in uses]

    def _sensitivity(self) -> Sensitivity:
        """With earlier decisions to try, it is no job of its own, as it is seldom needed."""
        if "sensitivity" in self._inputs:
            return Sensitivity.load(self._inputs["sensitivity"])
        of_model = {key: value for key, value in self._settings.task.items() if key not in ("part", "sizes")}
        whole = load_task(self._inputs["source"], **of_model)
        return analyse(whole, self._model, whole.samples(self._inputs["samples"]))

    @cached_property
    def _present(self) -> dict[str, tuple[Kind, tuple[int, ...]]]:
        """Gives the layers that the artifact will have.

        A static graph leaves some lookups to its host, or folds them.
        """
        found = {}

        def note(call: Call, x: torch.Tensor) -> torch.Tensor:
            found[call.layer] = call.kind, tuple(call.weight.shape)
            return call.apply(x, call.weight)

        with torch.inference_mode(), Intercept(self._model, note):
            next(self._task.batches(self._samples[:1])).run(self._model)
        special = {"embedding.default": layer_name("", "lookup"), "addmm.default": TRANSPOSED}
        used = {weight + special.get(op, "") for op, weight in self._uses}
        return {name: layer for name, layer in found.items() if name in used}
