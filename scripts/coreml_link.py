"""Writes a Core ML package from the graphs, the weights and the norm scales."""

from edgekiln.calibration.decisions import Calibration
from edgekiln.calibration.overflow import kept_in_fp32, peaks
from edgekiln.graphs.graph import Graph
from edgekiln.host.files import HOST_FILE, ImageFile
from edgekiln.host.release.provenance import Provenance
from edgekiln.store.job import Job
from edgekiln.targets.coreml.build.link import Compiled, Contents, build_package
from edgekiln.targets.coreml.build.lowering import Lowering
from edgekiln.weights.quantized.codes import Codes
from edgekiln.weights.quantized.treatments import Decisions
from edgekiln.weights.tensor_file import Weights


def build(job: Job) -> None:
    inputs, params = job.inputs, job.params
    graphs = {name: Graph.load(path) for name, path in job.group("traces").items()}
    calibration = Calibration.load(inputs["calibration"]) if "calibration" in inputs else None
    longest = graphs[params["functions"][-1]]
    sizes, widened = (peaks(longest, calibration, scaled=True), calibration.widened) if calibration else ({}, None)
    contents = Contents(
        graphs,
        Weights(inputs["weights"]),
        calibration.decisions if calibration else {},
        Lowering(**params["lowering"]),
        Decisions.load(inputs["decisions"]) if "decisions" in inputs else None,
        params["enumerated"],
        kept_in_fp32(longest, sizes, params["fp32_modules"], widened=widened),
        calibration,
        ImageFile.load(inputs["image_host"] / HOST_FILE) if "image_host" in inputs else None,
        Codes(inputs["codes"]) if "codes" in inputs else None,
        params["vendor_rounding"],
    )
    compiled = Compiled(Graph.load(inputs["template"]), inputs["program"]) if "program" in inputs else None
    build_package(job.outputs["package"], contents, compiled, Provenance.load(inputs["provenance"]))
