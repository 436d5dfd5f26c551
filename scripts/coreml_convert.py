"""Convert the marker graph to a Core ML program without weights."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.compat.coremltools import import_lightly

    import_lightly(torch=True)
    from edgekiln.graphs.graph import Graph
    from edgekiln.targets.coreml.compile import compile_program
    from edgekiln.targets.coreml.lowering import Lowering

    compile_program(Graph.load(job.inputs["marker"]), Lowering(**job.settings), job.outputs["program"])


if __name__ == "__main__":
    main(build)
