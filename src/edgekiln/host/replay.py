"""Records test vectors with a host, and replays them with it."""

import math
import warnings
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host.base import Host
from edgekiln.host.text.clock import as_in_a_build
from edgekiln.host.vectors import GraphVectors, Input, Observed, Values, Vector

_MOST_VALUES = 200  # Of one array.
_UNROUNDED_PIXELS = 0.1  # Those that are no whole numbers may differ in their last bits.


def record(host: Host, inputs: Mapping[str, Input], folder: Path, tolerance: float) -> GraphVectors:
    """`folder` has the files that the inputs name. `tolerance` is a relative distance."""
    observed = {name: _observe(host, given, folder) for name, given in inputs.items()}
    usual = _usual_sizes([each for each in observed.values() if isinstance(each, Observed)])
    vectors = [
        _vector(name, inputs[name], each, usual, tolerance)
        if isinstance(each, Observed)
        else Vector(name=name, input=inputs[name], is_refused=True)
        for name, each in observed.items()
    ]
    return GraphVectors(tolerance=tolerance, labels=host.label_names, vectors=vectors)


def replay(host: Host, expected: GraphVectors, folder: Path) -> Iterator[str]:
    """Says how each vector that does not hold differs."""
    for vector in expected.vectors:
        found = _observe(host, vector.input, folder)
        if isinstance(found, Observed):
            problem = "it is answered, but should be refused" if vector.is_refused else _difference(vector, found)
        else:
            problem = None if vector.is_refused else str(found)
        if problem:
            yield f"{vector.name}: {problem}"
    if host.label_names != expected.labels:
        yield "the labels are not those that passed the gate"


def _observe(host: Host, given: Input, folder: Path) -> Observed | KilnError:
    try:
        with warnings.catch_warnings(action="ignore"), as_in_a_build():  # Some of the inputs are meant to be cut.
            return host.observe(given, folder)
    except KilnError as refusal:
        return refusal


def _usual_sizes(observed: list[Observed]) -> dict[str, float]:
    """Gives each output's root mean square over all inputs, since one input's single logit may be near zero."""
    squares: dict[str, list[float]] = {}
    for each in observed:
        for name, array in each.outputs.items():
            if array.size and np.isfinite(array).all():
                squares.setdefault(name, []).append(float(np.square(array, dtype=np.float64).mean()))
    return {name: math.sqrt(np.mean(values)) for name, values in squares.items()}


def _vector(name: str, given: Input, found: Observed, usual: Mapping[str, float], tolerance: float) -> Vector:
    arrays = {key: _sampled(array) for key, array in found.arrays.items() if np.isfinite(array).all()}
    for key in found.outputs.keys() & arrays.keys():
        data = arrays[key].data
        size = max(math.hypot(*data), max(usual.get(key, 0), found.least_size) * math.sqrt(len(data)))
        arrays[key].within = float(f"{tolerance * size:.3g}")
    for key in (key for key, array in found.prepared.items() if (array % 1).any()):
        arrays[key].within = _UNROUNDED_PIXELS
    for key in found.scores.keys() & arrays.keys():  # No softmax, sigmoid or tanh widens a difference.
        source = arrays.get(next(iter(found.outputs)))
        arrays[key].within = source.within if source else math.inf
    return Vector(
        name=name,
        input=given,
        ids=list(found.ids),
        type_ids=list(found.type_ids),
        spans=list(found.spans),
        arrays={key: values for key, values in arrays.items() if math.isfinite(values.within)},
        answer=list(found.answer),
        ties=(ties := found.ties(tolerance)),
        entities=list(found.entities) if found.entities and not ties else None,
    )


def _sampled(array: np.ndarray) -> Values:
    """The stride shares no factor with the size, so that it comes upon every row and every column."""
    least = max(math.ceil(array.size / _MOST_VALUES), 1)
    stride = next(each for each in count(least) if each == 1 or math.gcd(each, array.size) == 1)
    data = [float(f"{value:.6g}") for value in array.ravel()[::stride].tolist()]
    return Values(count=array.size, stride=stride, data=data, within=0)


def _difference(vector: Vector, found: Observed) -> str | None:
    if list(found.ids) != vector.ids:
        return "its token ids differ"
    if list(found.type_ids) != vector.type_ids:
        return "its token types differ"
    if list(found.spans) != vector.spans:
        return "its tokens lie elsewhere in the text"
    for name, values in vector.arrays.items():
        if name not in found.arrays or found.arrays[name].size != values.count:
            return f"its {name} has another size"
        distance = np.linalg.norm(found.arrays[name].ravel()[:: values.stride] - np.array(values.data))
        if not distance <= values.within:
            return f"its {name} is off by {distance:.3g}, beyond {values.within:g}"
    if vector.entities is not None and list(found.entities) != vector.entities:
        return "its entities differ"
    if len(found.answer) != len(vector.answer):
        return "its answer has another length"
    for place, (given, expected) in enumerate(zip(found.answer, vector.answer, strict=True)):
        if (allowed := vector.ties.get(place, [expected])) and given not in allowed:
            return f"it answers '{given}', and not '{expected}'"
    return None
