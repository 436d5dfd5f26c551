"""Writes an ExecuTorch program from the graphs, the weights and the decisions."""

from edgekiln.host.release.provenance import Provenance
from edgekiln.store.job import Job
from edgekiln.targets.executorch.build.link import build_program
from edgekiln.targets.executorch.build.methods import Methods


def build(job: Job) -> None:
    inputs, params = job.inputs, job.params
    binder = Methods.with_weights(inputs)
    methods = binder.of_artifact(job.group("traces"), inputs.get("dynamic"), params["limit"])
    provenance, path = Provenance.load(inputs["provenance"]), job.outputs["artifact"]
    build_program(methods, inputs.get("program"), params["backend"], params["recipe"], provenance, path)
