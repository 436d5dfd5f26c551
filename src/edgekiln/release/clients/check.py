"""Holds a client library against the Python host, on the evaluation samples of a release that has not shipped yet."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgekiln.host.release.opening import open_release
from edgekiln.host.replay import record
from edgekiln.host.vectors import VECTORS, Vectors
from edgekiln.parity.clients import ClientCheck
from edgekiln.parity.measurement import Measurement
from edgekiln.parity.measuring.recording import inputs_of, tolerance_of
from edgekiln.release.bundle import lay_out, seal
from edgekiln.release.clients import kotlin
from edgekiln.tasks.load import load_task


def check_kotlin(
    folder: Path, inputs: Mapping[str, Path], target: str, graphs: Mapping[str, Any], tasks: Mapping[str, Any]
) -> ClientCheck:
    """Lays the release out in `folder`, with each sample as one more test vector, and has the library replay them."""
    if any(Measurement.load(inputs[f"measurement/{name}"]).problems for name in graphs):
        return ClientCheck(client="Kotlin", samples=0, failures=["the artifact does not run"])
    folder.mkdir()
    shipped, count = lay_out(folder, inputs, graphs), 0
    fields = {"release": folder.name, "target": target, "executed_by": "", "graphs": shipped}
    seal(folder, **fields)
    vectors = Vectors.of(folder)
    for name in vectors.graphs:
        samples = load_task(inputs[f"source/{name}"], **tasks[name]).samples(inputs[f"samples/{name}"])
        golden, tolerance = folder / shipped[name].golden, tolerance_of(shipped[name].recipe)
        recorded = record(open_release(folder, name), inputs_of(samples, golden), golden, tolerance)
        vectors.graphs[name].vectors += recorded.vectors
        count += len(samples)
    vectors.save(folder / VECTORS)
    seal(folder, **fields)
    failures = [failure for name in vectors.graphs or graphs for failure in kotlin.self_test(folder, name)]
    return ClientCheck(client="Kotlin", samples=count, failures=[each.replace(str(folder), "it") for each in failures])
