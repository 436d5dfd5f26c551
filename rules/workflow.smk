# `kiln.model.x`, `kiln.graph.x` and the like are input and params functions that read config.yaml; see
# src/edgekiln/pipeline/. `kiln.script` runs a file of scripts/, and has a content key decide when it must.

import edgekiln.pipeline.workflow

kiln = edgekiln.pipeline.workflow.Kiln(workflow, config)


include: "weights.smk"
include: "calibration.smk"
include: "graphs.smk"
include: "quantization.smk"
include: "host.smk"
include: "parity.smk"
include: "release.smk"
include: "report.smk"


for _target_rules in kiln.target_rules:

    include: _target_rules


kiln.rules.wrap()
