"""Lets a program be run, as the cache does not keep a file's mode."""

from edgekiln.store.job import Job


def finish(job: Job) -> None:
    job.output.chmod(0o755)
