"""Judges a release's measurements."""

import logging
from pathlib import Path
from pkgutil import resolve_name

from edgekiln.errors import first_line
from edgekiln.parity.gate import Measured, verdict
from edgekiln.parity.report import Costs, Diagnosis, Measurement
from edgekiln.store.earlier import current_record
from edgekiln.store.job import Job


def build(job: Job) -> None:
    paths = job.group("measurements")

    def diagnose(graph: str) -> Diagnosis | None:
        """The measurement's record has its inputs. Its code is loaded only now, as a verdict needs no torch."""
        if (record := current_record(paths[graph])) is None:
            return None
        inputs = {role: Path(content.path) for role, content in record.inputs.items()}
        try:
            diagnose_artifact = resolve_name("edgekiln.parity.setup:diagnose_artifact")
            return diagnose_artifact(inputs, record.settings, job.outputs["parity"].parent)
        except Exception as error:  # The verdict stands without it.
            logging.getLogger("edgekiln").warning("The error could not be traced to its stage (%s).", first_line(error))
            return None

    graphs = {
        name: Measured(measurement=Measurement.load(paths[name]), **given)
        for name, given in job.params["graphs"].items()
    }
    costs = Costs.load(job.inputs["costs"]) if "costs" in job.inputs else None
    verdict(job.params["release"], graphs, job.params["gates"], costs, diagnose).save(job.outputs["parity"])
