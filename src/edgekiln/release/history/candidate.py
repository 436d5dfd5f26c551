"""Compares a release that has passed its gate with the version that has shipped."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgekiln.config import paths
from edgekiln.errors import first_line
from edgekiln.host.release.provenance import Provenance
from edgekiln.parity.measurement import Measurement
from edgekiln.parity.sizes import GraphFiles
from edgekiln.parity.verdict import Parity
from edgekiln.registry import target_named
from edgekiln.release.history.comparison import Comparison, compare, paired_graphs
from edgekiln.release.history.shipping import restore
from edgekiln.release.history.version import Built, Version


def candidate_of(
    inputs: Mapping[str, Path], target: str, graphs: Mapping[str, Mapping[str, Any]], *, is_whole: bool
) -> Version:
    measurements = {name: Measurement.load(inputs[f"measurement/{name}"]) for name in graphs}
    built = {
        name: Built(GraphFiles.of_job(inputs, name), measurements[name].signatures, graphs[name]["truncate"])
        for name in graphs
    }
    weights = [Provenance.load(inputs[f"provenance/{name}"]) for name in graphs]
    version = Version.of(target, built, weights, Parity.load(inputs["parity"]), is_whole=is_whole)
    version.outcomes = {name: each.outcomes for name, each in measurements.items() if each.outcomes.samples}
    return version


def compare_with_shipped(
    candidate: Version, inputs: Mapping[str, Path], graphs: Mapping[str, Mapping[str, Any]], scratch: Path
) -> Comparison:
    """Where the shipped version's record lacks some of today's labelled samples, it is run on them."""
    if "shipped" not in inputs:
        return compare(None, candidate)
    shipped = Version.load(inputs["shipped"])
    found = compare(shipped, candidate)
    pairs = paired_graphs(shipped, candidate)
    outdated = [name for name in pairs if _labelled(candidate, name) not in (set(), _labelled(shipped, pairs[name]))]
    if not outdated:
        return found
    if found.breaks:
        return found.model_copy(update={"scores": {}, "notes": ["its score was not compared"]})
    from edgekiln.release.history.rerun import outcomes_today  # It imports torch.

    try:
        restore(shipped, scratch / "shipped")
        target_named(shipped.target).prepare_process()
        for name in outdated:
            files = inputs[f"source/{name}"], inputs[f"samples/{name}"]
            today = outcomes_today(scratch / "shipped", pairs[name], *files, graphs[name], candidate.outcomes[name])
            shipped.outcomes[pairs[name]] = today
    except (
        Exception
    ) as error:  # Whatever a runtime raises, what could not be compared has not been shown to be as good.
        again = paths.COMPARISON.format(release=inputs["shipped"].parent.name)
        cause = f"the shipped version could not be run on the new samples ({first_line(error).rstrip('.')})"
        return found.model_copy(update={"scores": {}, "breaks": [f"{cause}. To try again: snakemake -j1 -f {again}"]})
    found = compare(shipped, candidate)
    found.notes.append("the samples have changed, so the shipped version was run on today's")
    return found


def _labelled(version: Version, graph: str) -> set[str]:
    samples = version.outcomes[graph].samples if graph in version.outcomes else []
    return {outcome.id for outcome in samples if outcome.merit is not None}
