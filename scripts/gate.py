"""Judges a release's measurements."""

from edgekiln.parity.gate import Measured, judge
from edgekiln.parity.report import Costs, Measurement
from edgekiln.store.job import Job


def build(job: Job) -> None:
    measured = {name: Measurement.load(path) for name, path in job.group("measurements").items()}
    graphs = {name: Measured(measurement=measured[name], **given) for name, given in job.params["graphs"].items()}
    costs = Costs.load(job.inputs["costs"]) if "costs" in job.inputs else None
    judge(job.params["release"], graphs, job.params["gates"], costs).save(job.outputs["parity"])
