"""Measure a release's size and speed against fp32."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    import os
    from pathlib import Path
    from unittest import mock

    from edgekiln.config import paths
    from edgekiln.parity.costs import Pair, assess
    from edgekiln.pipeline.process import import_runtime

    import_runtime(job.packages)
    release, runner = job.settings["release"], job.settings["runner"]
    pairs = {name: Pair.of(name, job.inputs, runner, given) for name, given in job.settings["runner_options"].items()}
    log = Path(paths.LATENCY.format(release=release))
    again = f"See {log}. To time it again: snakemake -j1 -f {paths.COSTS.format(release=release)}"
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):  # The job holds every core only to keep others away.
        costs, latencies = assess(pairs, job.settings["limits"], again)
    costs.save(job.outputs["costs"])
    log.parent.mkdir(parents=True, exist_ok=True)
    latencies.save(log)


if __name__ == "__main__":
    main(build)
