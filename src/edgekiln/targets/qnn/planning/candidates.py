"""Orders the steps by which operators get finer types, the best value first, for the search to choose from."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from edgekiln.graphs.graph import Node
from edgekiln.quantization.allocation import Option, upgrades
from edgekiln.quantization.search import Candidate
from edgekiln.targets.qnn.function import PRODUCTS, Function, is_move, kind_of
from edgekiln.targets.qnn.plan import FIRST_PRECISION, PRECISIONS, Plan, Precision
from edgekiln.targets.qnn.planning.sensitivity import Errors
from edgekiln.weights.quantized.treatments import Layer

# Assumed, as the simulator says nothing of speed: each finer type adds an operator's work once more, and the vector
# unit takes as long over one value as the matrix unit over this many multiplications.
_VECTOR_WORK = 32
_WORTH_A_TRIAL = 0.98  # A candidate has at most this share of the squared error of the one before.
_FP16 = PRECISIONS.index("fp16")


@dataclass(frozen=True)
class _Site:
    """A source of error. It is that of the coarsest of its operators."""

    operators: frozenset[str]
    errors: np.ndarray


def candidates(
    function: Function, plan: Plan, of_values: Errors, of_constants: Errors, refused: Collection[tuple[str, Precision]]
) -> list[Candidate]:
    """Lists the plans from the recipe's own type throughout to fp16 throughout. `function` is the longest."""
    work = {function.name_of(node): _work(function, node) for node in function.body if not is_move(node)}
    sites = [*_value_sites(function, of_values), *(_Site(frozenset({n}), of_constants[n]) for n in work)]
    first = PRECISIONS.index(FIRST_PRECISION[plan.recipe])

    def possible(name: str, level: int) -> int:
        return next(each for each in range(level, _FP16 + 1) if (name, PRECISIONS[each]) not in refused)

    levels = {name: possible(name, first) for name in work}
    sites_of = defaultdict(list)
    for site in sites:
        for name in site.operators:
            sites_of[name].append(site)

    def error(of: Collection[_Site]) -> float:
        return float(sum(site.errors[min(map(levels.__getitem__, site.operators))] for site in of))

    def candidate(squared: float) -> Candidate:
        precisions = {name: PRECISIONS[level] for name, level in levels.items()}
        return Candidate(with_precisions(function, plan, precisions), max(squared, 0) ** 0.5)

    squared = error(sites)
    found = [candidate(squared)]
    for _, level, names in sorted(upgrade for site in sites for upgrade in _upgrades(site, first, work)):
        touched = list({id(site): site for name in names for site in sites_of[name]}.values())
        before, earlier = error(touched), {name: levels[name] for name in names}
        levels |= {name: max(levels[name], possible(name, level)) for name in names}
        if error(touched) >= before:  # As where a neighbour would overflow in fp16.
            levels |= earlier
        squared -= before - error(touched)
        found += [candidate(squared)] if squared < _WORTH_A_TRIAL * found[-1].error ** 2 else []
    found += [candidate(squared)]
    levels |= dict.fromkeys(levels, _FP16)
    return [*found, candidate(0)]


def with_precisions(function: Function, plan: Plan, precisions: Mapping[str, Precision]) -> Plan:
    layers, first = {}, FIRST_PRECISION[plan.recipe]
    for node in filter(function.is_layer, function.body):
        is_wide, shape = precisions.get(function.name_of(node)) == "fp16", function.constants[node.inputs[1]].shape
        layers[function.name_of(node)] = Layer.of(
            "conv" if shape[2:] else "linear", shape, "half" if is_wide else "channelwise"
        )
    finer = {name: precision for name, precision in precisions.items() if precision != first}
    return plan.model_copy(update={"precisions": finer, "layers": layers})


def work_shares(function: Function, plan: Plan) -> dict[str, float]:
    """Gives the share of the work that is done in each type."""
    sums = dict.fromkeys(PRECISIONS, 0.0)
    for node in (node for node in function.body if not is_move(node)):
        sums[plan.precisions.get(function.name_of(node), FIRST_PRECISION[plan.recipe])] += _work(function, node)
    return {precision: round(work / sum(sums.values()), 4) for precision, work in sums.items() if work}


def _value_sites(function: Function, errors: Errors) -> Iterator[_Site]:
    operators: dict[str, set[str]] = defaultdict(set)
    for node in (node for node in function.body if not is_move(node)):
        for value in filter(function.is_computed, (*node.inputs, *node.outputs)):
            operators[function.names[function.source(value)]].add(function.name_of(node))
    return (_Site(frozenset(names), errors[value]) for value, names in operators.items())


def _upgrades(site: _Site, now: int, work: Mapping[str, float]) -> Iterator[tuple[float, int, list[str]]]:
    cost = sum(work[name] for name in site.operators)
    for slope, level in upgrades({level: Option(level, error) for level, error in enumerate(site.errors)}, now):
        if slope < 0:
            yield float(f"{slope / cost:.3g}"), level, sorted(site.operators)


def _work(function: Function, node: Node) -> float:
    types = function.graph.types
    count = max(prod(types[node.outputs[0]].shape), 1)
    if function.is_layer(node):
        return count * prod(types[node.inputs[1]].shape[1:])
    return count * (types[node.inputs[0]].shape[-1] if kind_of(node) in PRODUCTS else _VECTOR_WORK)
