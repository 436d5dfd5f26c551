"""Sets files' times so that Snakemake, which goes by them, finds no reason to run a job that is not due by its key."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

from edgekiln.store.atomic import write_atomically
from edgekiln.store.hashes import file_md5, remember
from edgekiln.store.job import Job

_LONG_AGO = 2 * 10**9  # In nanoseconds, as all times here.


def put_in_order(job: Job, inputs: Iterable[Path]) -> None:
    """After a `touch`, a copy or a pull, an output may look older than its inputs, or lie in the future."""
    earliest = max([_LONG_AGO, *_times(inputs)])
    if not job.is_result and not job.output.exists():  # Or all that wait for this check would count as due.
        write_atomically(job.output, b"")
    for path in filter(Path.exists, job.outputs.values()):
        # A check's file holds nothing, so it is kept as old as it can be.
        wanted = max(path.stat().st_mtime_ns, earliest) if job.is_result else earliest
        if (moment := min(wanted, time.time_ns())) != path.stat().st_mtime_ns:
            md5 = file_md5(path) if path.is_file() else None
            os.utime(path, ns=(moment, moment))
            if md5:
                remember(path, md5)


def _times(paths: Iterable[Path]) -> list[int]:
    return [path.stat().st_mtime_ns for path in paths if path.exists()]
