"""Writes an ONNX file from the converted graph, the weights and the decisions."""

from edgekiln.host.release.provenance import Provenance
from edgekiln.store.job import Job
from edgekiln.targets.onnx.build.link import Format, link, save
from edgekiln.weights.quantized.codes import Codes
from edgekiln.weights.quantized.treatments import Decisions
from edgekiln.weights.tensor_file import Weights


def build(job: Job) -> None:
    inputs, outputs = job.inputs, job.outputs
    layers = Decisions.load(inputs["decisions"]).layers if "decisions" in inputs else {}
    model = link(
        inputs["program"], Weights(inputs["weights"]), layers, Codes(inputs["codes"]) if "codes" in inputs else None
    )
    save(model, Format(**job.params), Provenance.load(inputs["provenance"]), outputs["artifact"], outputs["data"])
