"""Measures how long an artifact takes to load, and how much memory it then needs."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from edgekiln.host.release.golden import load_golden
from edgekiln.host.runner import Runner
from edgekiln.parity.measuring.costs import golden_call
from edgekiln.parity.timings import Footprint

_SAMPLED_EVERY = 0.002  # Seconds.


def footprint(open_runner: Callable[[], Runner], golden: Path) -> Footprint:
    """The memory is what the process gains while it loads the artifact and calls each function once."""
    process, is_done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not is_done.wait(_SAMPLED_EVERY):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        started = time.perf_counter()
        runner = open_runner()
        load_ms = 1000 * (time.perf_counter() - started)
        for function in (name for name in runner.functions if (golden / name).exists()):
            golden_call(runner, function, load_golden(golden, function, "inputs"))()
        sizes.append(process.memory_info().rss)
    finally:
        is_done.set()
        watcher.join()
    return Footprint(load_ms=round(load_ms, 1), peak_mb=round((max(sizes) - sizes[0]) / 1e6, 1))
