"""Judge a release's measurements. The report is published before a fail stops the build."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.parity.gate import Measured, judge
    from edgekiln.parity.report import Costs, Measurement

    graphs = {
        name: Measured(measurement=Measurement.load(job.inputs[f"{name}/measurement"]), **settings)
        for name, settings in job.settings["graphs"].items()
    }
    costs = Costs.load(job.inputs["costs"]) if "costs" in job.inputs else None
    judge(job.settings["release"], graphs, job.settings["gates"], costs).save(job.outputs["parity"])


def finish(job: Job) -> None:
    from edgekiln.errors import KilnError
    from edgekiln.parity.report import Parity

    if Parity.load(job.outputs["parity"]).verdict != "pass":
        raise KilnError(f"{job.outputs['parity']}: the gate failed, so nothing is released.")


if __name__ == "__main__":
    main(build, finish)
