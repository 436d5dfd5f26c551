# Each rule names its inputs by path patterns, so grep finds a file's maker and its readers. `kiln` is all that these
# files add to a Snakefile:
#   kiln.of_model(...), kiln.each_bucket(...), ...   fill a pattern in from config.yaml; see pipeline/patterns.py
#   kiln.model.x, kiln.graph.x, kiln.release.x, ...  read the property x of that view in pipeline/
#   kiln.on("name").x                                reads it of that target's class
#   kiln.script(...)                                 runs a file of scripts/, whenever its content key calls for that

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


kiln.complete_rules(log="logs/{rule}/{job}.log", conda="envs/edgekiln.yaml", wildcard_constraints=kiln.constraints())
