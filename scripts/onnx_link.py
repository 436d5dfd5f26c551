"""Write an ONNX file from the converted graph, the weights and the decisions."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.quantization.decisions import Decisions
    from edgekiln.targets.onnx.link import Format, link, save
    from edgekiln.weights.provenance import Provenance
    from edgekiln.weights.tensor_file import Weights

    inputs, outputs = job.inputs, job.outputs
    layers = Decisions.load(inputs["decisions"]).layers if "decisions" in inputs else {}
    model = link(inputs["program"], Weights(inputs["weights"]), layers)
    save(model, Format(**job.settings), Provenance.load(inputs["provenance"]), outputs["artifact"], outputs["data"])


if __name__ == "__main__":
    main(build)
