"""Checks a release where it is: its files against the manifest, and its recorded calls and vectors on this runtime."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host.release.golden import load_golden
from edgekiln.host.release.manifest import PARITY, Manifest
from edgekiln.host.release.opening import open_release
from edgekiln.host.replay import replay
from edgekiln.host.runner import open_runner
from edgekiln.host.vectors import GraphVectors, Vectors
from edgekiln.parity.metrics.distance import distance
from edgekiln.parity.verdict import GraphParity, Parity
from edgekiln.registry import target_named
from edgekiln.release.clients import kotlin

_OF_INT8_ACTIVATIONS = 0.15


def verify(folder: Path, *, trust_code: bool = False) -> Iterator[str]:
    """Gives a line for each check that holds, and raises at the first that does not."""
    manifest = Manifest.of(folder)
    yield check_files(folder, manifest)
    parity = Parity.load(folder / PARITY)
    if parity.verdict != "pass":
        raise KilnError(f"{folder / PARITY}: the verdict is {parity.verdict}. Build the release again.")
    for name, graph in manifest.graphs.items():
        limit = tolerance(parity.graphs[name])
        runner = open_runner(
            target_named(manifest.runtime or manifest.target).runner, folder / graph.artifact, graph.runner_options
        )
        for function, signature in graph.functions.items():
            actual = runner.run(function, load_golden(folder / graph.golden, function, "inputs"))
            expected = load_golden(folder / graph.golden, function, "outputs")
            for output in signature.outputs:
                error = golden_error(actual[output], expected[output])
                found = f"{name} {function} {output}: rel_l2 {error:.2g} from its golden output"
                found += f", run by {runner.executed_by}"
                if not error <= limit:
                    raise KilnError(f"{folder}: {found}. The limit is {limit:g}: do not ship it on this runtime.")
                yield found
    for name, vectors in Vectors.of(folder).graphs.items():
        host = open_release(folder, name, trust_code=trust_code)
        yield _replayed(folder, name, vectors, list(replay(host, vectors, folder / manifest.graphs[name].golden)))


def verify_with_kotlin(folder: Path) -> Iterator[str]:
    manifest, vectors = Manifest.of(folder), Vectors.of(folder).graphs
    yield check_files(folder, manifest)
    for name in vectors or manifest.graphs:  # Without vectors, the library says why it cannot.
        failures = kotlin.self_test(folder, name)
        yield f"{_replayed(folder, name, vectors.get(name), failures)}, run by {kotlin.EXECUTED_BY}"


def _replayed(folder: Path, name: str, expected: GraphVectors | None, failures: list[str]) -> str:
    if failures or not expected:
        raise KilnError(f"{folder}: {name} fails its test vectors ({'; '.join(failures[:3])}). Do not ship it so.")
    return f"{name}: {len(expected.vectors)} test vectors hold"


def golden_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """A made-up input may give NaN, and equal arrays are right even then."""
    return 0.0 if np.array_equal(actual, expected, equal_nan=True) else distance(actual, expected).rel_l2


def tolerance(graph: GraphParity) -> float:
    """The golden run and another may each be as far from the model as the gate allows."""
    if "runtime_kl_ratio" in graph.gates:  # In int4 most of that is the weights' rounding, which both runs share.
        return _OF_INT8_ACTIVATIONS
    return 2 * graph.gates.get("rel_l2_mean", graph.gates.get("rel_l2_max", graph.metrics["rel_l2_max"] or 0))


def check_files(folder: Path, manifest: Manifest) -> str:
    manifest.check_files(folder)
    return f"{len(manifest.files)} files match the manifest"
