"""Write a Core ML package from the graphs, the weights and the norm scales."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.calibration.decisions import Calibration
    from edgekiln.graphs.graph import Graph
    from edgekiln.quantization.decisions import Decisions
    from edgekiln.targets.coreml.link import Compiled, Contents, build_package
    from edgekiln.targets.coreml.lowering import Lowering
    from edgekiln.weights.provenance import Provenance
    from edgekiln.weights.tensor_file import Weights

    inputs = job.inputs
    graphs = {name: Graph.load(inputs[name]) for name in job.settings["functions"]}
    decisions = Calibration.load(inputs["calibration"]).decisions if "calibration" in inputs else {}
    quantization = Decisions.load(inputs["decisions"]) if "decisions" in inputs else None
    contents = Contents(
        graphs,
        Weights(inputs["weights"]),
        decisions,
        Lowering(**job.settings["lowering"]),
        quantization,
        job.settings["enumerated"],
    )
    compiled = Compiled(Graph.load(inputs["marker"]), inputs["program"]) if "program" in inputs else None
    build_package(job.outputs["package"], contents, compiled, Provenance.load(inputs["provenance"]))


if __name__ == "__main__":
    main(build)
