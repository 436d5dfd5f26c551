"""Converts the fused graph to an ONNX model for onnxruntime-genai, without weights."""

from edgekiln.store.job import Job
from edgekiln.targets.onnx.genai.convert import convert


def build(job: Job) -> None:
    convert(job.inputs["graph"], job.outputs["program"])
