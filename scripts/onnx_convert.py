"""Converts the dynamic graph to an ONNX model without weights."""

from edgekiln.store.job import Job
from edgekiln.targets.onnx.build.convert import convert


def build(job: Job) -> None:
    convert(job.inputs["graph"], job.params["opset"], job.outputs["program"])
