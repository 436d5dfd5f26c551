"""Notes a release in its history, and copies it to its `copy_to`."""

from edgekiln.release.history.comparison import Comparison
from edgekiln.release.history.log import History
from edgekiln.release.history.shipping import App, ship
from edgekiln.store.job import Job


def finish(job: Job) -> None:
    candidate = Comparison.load(job.inputs["comparison"]).candidate
    ship(History(job.output.name), candidate, job.output, App.of(**job.unkeyed))
