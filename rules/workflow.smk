# Snakemake schedules; `kiln` knows each job's inputs and whether its content key has changed.

from edgekiln.config import paths
from edgekiln.pipeline.workflow import Kiln

kiln = Kiln(workflow, config)


wildcard_constraints:
    model=paths.NAME,
    graph=paths.NAME,
    release=paths.NAME,
    backbone=paths.NAME,
    target=paths.NAME,
    recipe=kiln.recipes,
    length=r"\d+",


include: "weights.smk"
include: "calibration.smk"
include: "graphs.smk"
include: "quantization.smk"
include: "coreml.smk"
include: "onnx.smk"
include: "executorch.smk"
include: "parity.smk"
include: "release.smk"
include: "report.smk"
