"""Converts the template graph to a Core ML program without weights."""

from edgekiln.store.job import Job
from edgekiln.targets.coreml.workarounds import import_converter


def build(job: Job) -> None:
    import_converter()  # First, or the next ones import all of coremltools.
    from edgekiln.graphs.graph import Graph
    from edgekiln.targets.coreml.build.compile import compile_program
    from edgekiln.targets.coreml.build.lowering import Lowering

    compile_program(Graph.load(job.inputs["template"]), Lowering(**job.params), job.outputs["program"])
