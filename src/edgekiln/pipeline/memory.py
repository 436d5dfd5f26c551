"""Says before a build starts that a language model will not fit in this machine's memory."""

import os
import resource
from collections.abc import Iterable
from math import prod
from pathlib import Path

from safetensors import SafetensorError, safe_open

from edgekiln.errors import KilnError

BASE_MB, COPIES = 1500, 1.4  # The peak of rounding to int4, and of its gate: the libraries, and the fp32 weights.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_memory(model: str, weights: Iterable[Path], allowed_mb: float | None) -> None:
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
