"""Estimates the memory, time and threads of a job from the size of its weights, and refuses what cannot fit."""

import os
import resource
from collections.abc import Callable, Iterable
from math import prod
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from edgekiln.errors import KilnError
from edgekiln.pipeline.project import Project
from edgekiln.store.scheduling import KeyedRules
from edgekiln.store.snakemake import Snakemake

BASE_MB, COPIES = 1500, 1.4  # The peak of rounding to int4, and of its gate: the libraries, and the fp32 weights.
_TINY_MB, _MOST_THREADS = 20, 8
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Resources:
    project: Project
    rules: KeyedRules
    run: Snakemake

    def memory(self, base: int, copies: float, in_int4: float | None = None) -> Callable[..., int]:
        """Gives megabytes: `base` for the libraries, and so many copies of the weights."""

        def megabytes(wildcards: Any) -> int:
            names = dict(wildcards)
            own = in_int4 if in_int4 and self.project.artifact(names).is_int4 else copies
            return base + int(own * self.project.size_mb(names))

        return megabytes

    def minutes(self, base: int, per_gb: int) -> Callable[..., int]:
        return lambda wildcards: base + int(per_gb * self.project.size_mb(dict(wildcards)) / 1000)

    def threads(self, wildcards: Any) -> int:
        """This is for a job that runs the model. Snakemake lowers it to the cores that it has."""
        size = self.project.size_mb(dict(wildcards))
        return 1 if size < _TINY_MB else 2 if size < 1000 else 4 if size < 4000 else _MOST_THREADS

    def quiet_threads(self, wildcards: Any) -> int:
        """A job that takes times gets all local cores, so that nothing runs beside it."""
        return self.run.cores if self.run.runs_locally else 1

    def threads_but_one(self, wildcards: Any) -> int:
        """Leaves a local core to the jobs that can use only one, so that this job runs beside them and not after."""
        return min(self.threads(wildcards), self.cores_but_one(wildcards))

    def cores_but_one(self, wildcards: Any) -> int:
        return max(1, self.run.cores - 1) if self.run.runs_locally else _MOST_THREADS

    def threads_beside_longer(self, wildcards: Any) -> int:
        """Leaves a local core free only if a longer job is due, which is a conversion or the model's answers."""
        has_longer = any(job.step.endswith(("_convert", "reference")) for job in self.rules.scheduled.values())
        return self.threads_but_one(wildcards) if has_longer else self.threads(wildcards)

    def answers_ahead(self, wildcards: Any) -> bool:
        """Says whether the model's answers are worth a job of their own. A tiny model's take less than starting one."""
        graph = self.project.graph(vars(wildcards))
        if graph.model.is_own or graph.settings.kind.has_cache:  # Their answers are not kept.
            return False
        return bool(graph.model.hub_weights) or graph.model.size_mb >= _TINY_MB

    def check_memory(self) -> None:
        """Says before a build starts that a language model will not fit in this machine's memory."""
        heavy = (job for job in self.rules.scheduled.values() if job.step in ("round_weights", "measure"))
        for name in sorted({job.inputs["source"].name for job in heavy if "codes" in job.inputs | job.outputs}):
            _check_fits(name, self.project.models[name].weight_files, self.run.memory_limit_mb)


def _check_fits(model: str, weights: Iterable[Path], allowed_mb: float | None) -> None:
    """`allowed_mb` is Snakemake's `--resources mem_mb`."""
    needed, limit = BASE_MB + COPIES * sum(map(_fp32_mb, weights)), min(_machine_mb(), allowed_mb or float("inf"))
    if needed > limit:
        raise KilnError(
            f"config.yaml: model {model} takes about {needed / 1000:.1f} GB of memory to build in int4, and this build "
            f"may use {limit / 1000:.1f} GB. Raise the limit, or build on a larger machine or a cluster."
        )


def _fp32_mb(path: Path) -> float:
    try:
        with safe_open(path, "numpy") as file:
            return 4 * sum(prod(file.get_slice(name).get_shape()) for name in file.keys()) / 1e6  # noqa: SIM118
    except SafetensorError:  # A pickle says nothing of its types until it is read.
        return path.stat().st_size / 1e6


def _machine_mb() -> float:
    texts = (Path(name).read_text().strip() for name in _CONTAINER_LIMITS if Path(name).exists())
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    return min(limit for limit in (*limits, *(int(text) for text in texts if text.isdigit())) if limit > 0) / 1e6
