"""Judges a release's measurements."""

from edgekiln.parity.clients import ClientCheck
from edgekiln.parity.gate import Measured, verdict
from edgekiln.parity.measurement import Findings, Measurement
from edgekiln.parity.timings import Costs
from edgekiln.store.job import Job


def build(job: Job) -> None:
    measurements, findings = job.group("measurements"), job.group("findings")
    graphs = {
        name: Measured(
            **given, measurement=Measurement.load(measurements[name]), findings=Findings.load(findings[name])
        )
        for name, given in job.params["graphs"].items()
    }
    costs = Costs.load(job.inputs["costs"]) if "costs" in job.inputs else None
    client = ClientCheck.load(job.inputs["client"]) if "client" in job.inputs else None
    verdict(job.params["release"], graphs, job.params["gates"], costs, client).save(job.outputs["parity"])
