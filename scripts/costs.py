"""Measures a release's size and speed against fp32."""

import os
from pathlib import Path

from edgekiln.config import paths
from edgekiln.parity.measuring.costs import Pair, assess
from edgekiln.parity.sizes import GraphFiles, carried
from edgekiln.registry import target_named
from edgekiln.store.job import Job


def build(job: Job) -> None:
    params, release = job.params, job.params["release"]
    os.environ["OMP_NUM_THREADS"] = "1"  # The job holds every core only to keep others away.
    target_named(params["target"]).prepare_process()
    pairs = {
        name: Pair.of(name, job.inputs, params["runner"], given) for name, given in params["runner_options"].items()
    }
    log = Path(paths.LATENCY.format(release=release))
    again = f"See {log}. To time it again: snakemake -j1 -f {paths.COSTS.format(release=release)}"
    parts = carried((GraphFiles.of_job(job.inputs, name) for name in pairs), is_whole=params["is_whole"])
    costs, latencies = assess(pairs, parts, params["limits"], again, params["budgets"])
    costs.save(job.outputs["costs"])
    log.parent.mkdir(parents=True, exist_ok=True)
    latencies.save(log)
