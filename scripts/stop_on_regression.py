"""Stops the build if a new version should not replace the shipped one."""

from edgekiln.errors import KilnError
from edgekiln.release.history.comparison import Comparison
from edgekiln.release.history.log import History
from edgekiln.store.job import Job


def finish(job: Job) -> None:
    comparison, history = Comparison.load(job.output), History(job.output.stem)
    if history.stops(comparison) and not history.is_held:
        raise KilnError(f"{job.output}: the new version was stopped: {comparison.reasons[0]}.")
