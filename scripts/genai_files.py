"""Writes the config and the tokenizer files that onnxruntime-genai reads."""

from edgekiln.store.job import Job
from edgekiln.targets.onnx.genai.folder import write_files


def build(job: Job) -> None:
    write_files(job.inputs["program"], job.inputs["host"], job.outputs, **job.params["cache"])
