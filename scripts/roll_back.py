"""Restores the version that a rollback holds, and copies it to its `copy_to`."""

import logging

from edgekiln.release.history.log import History
from edgekiln.release.history.shipping import App, bring_up_to_date, restore
from edgekiln.release.history.version import Version
from edgekiln.store.job import Job


def build(job: Job) -> None:
    restore(Version.load(job.inputs["held"]), job.output)


def finish(job: Job) -> None:
    app, version = App.of(**job.unkeyed), Version.load(job.inputs["held"])
    if app and (said := bring_up_to_date(History(job.output.name), version, job.output, app)):
        logging.getLogger("edgekiln").warning("%s", said)
