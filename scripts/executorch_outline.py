"""Writes what lowering needs of the weights and the decisions. A new checkpoint leaves it as it was."""

from edgekiln.graphs.capture.dynamic import interface_of
from edgekiln.graphs.graph import Graph
from edgekiln.host.files import HOST_FILE
from edgekiln.host.generation.settings import DecoderFile
from edgekiln.host.release.provenance import Provenance
from edgekiln.store.job import Job
from edgekiln.targets.executorch.build.outline import Outline
from edgekiln.targets.executorch.description import room_for
from edgekiln.weights.quantized.treatments import Decisions
from edgekiln.weights.tensor_file import Weights


def build(job: Job) -> None:
    inputs = job.inputs
    used = [name for path in job.group("traces").values() for name in Graph.load(path).weights.values()]
    used += [name for _, name in interface_of(inputs["dynamic"]).uses] if "dynamic" in inputs else []
    layers = Decisions.load(inputs["decisions"]).layers if "decisions" in inputs else {}
    room = room_for(Provenance.load(inputs["provenance"]))
    outline = Outline.of(Weights(inputs["weights"]), used, layers, room)
    if "host" in inputs:
        outline.end_ids = DecoderFile.load(inputs["host"] / HOST_FILE).end_ids
    outline.save(job.outputs["outline"])
