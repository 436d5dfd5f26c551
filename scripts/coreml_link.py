"""Write a Core ML package from the graphs, the weights and the norm scales."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.calibration.decisions import Calibration
    from edgekiln.graphs.graph import Graph
    from edgekiln.graphs.overflow import kept_in_fp32, peaks
    from edgekiln.quantization.decisions import Decisions
    from edgekiln.targets.coreml.link import Compiled, Contents, build_package
    from edgekiln.targets.coreml.lowering import Lowering
    from edgekiln.weights.provenance import Provenance
    from edgekiln.weights.tensor_file import Weights

    inputs = job.inputs
    graphs = {name: Graph.load(inputs[name]) for name in job.settings["functions"]}
    calibration = Calibration.load(inputs["calibration"]) if "calibration" in inputs else None
    longest = graphs[job.settings["functions"][-1]]
    sizes = peaks(longest, calibration, scaled=True) if calibration else {}
    quantization = Decisions.load(inputs["decisions"]) if "decisions" in inputs else None
    contents = Contents(
        graphs,
        Weights(inputs["weights"]),
        calibration.decisions if calibration else {},
        Lowering(**job.settings["lowering"]),
        quantization,
        job.settings["enumerated"],
        kept_in_fp32(longest, sizes, job.settings["fp32_modules"]),
        calibration,
    )
    compiled = Compiled(Graph.load(inputs["marker"]), inputs["program"]) if "program" in inputs else None
    build_package(job.outputs["package"], contents, compiled, Provenance.load(inputs["provenance"]))


if __name__ == "__main__":
    main(build)
