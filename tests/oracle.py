"""Builds a tiny project of every task for every target, and records the hashes and the verdicts.

A change that should keep behaviour must keep this record. It depends on the CPU, so compare two from one machine:

    export PYTHONHASHSEED=0
    python tests/oracle.py before.json [TASK ...]
    python tests/oracle.py after.json [TASK ...] && diff before.json after.json

Some of Qualcomm's binaries differ between any two runs, in their padding (docs/qnn.md).
"""

import hashlib
import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import conftest  # noqa: F401  It sets the process up as for the tests.
import in_process
import language_models
import yaml
from every_task import PROJECTS

from edgekiln.errors import KilnError
from edgekiln.registry import target_named

MAKERS = PROJECTS | {"chat": lambda folder: language_models.project(folder, language_models.model())}
GATED = [("coreml", "fp16"), ("onnx", "fp32"), ("executorch", "fp32")]
UNGATED = [("qnn", "fp16"), ("coreai", "fp16")]  # Their simulators are slow, so only some are gated below.
INT8 = [(target, "int8") for target in ("coreml", "onnx", "executorch")]
FURTHER = {
    "text-encoder": [*INT8, ("coreml", "lut4"), ("qnn", "w8a16"), ("coreai", "fp32")],
    "image-classifier": [*INT8, ("qnn", "w8a8")],
    "seq2seq": [("onnx", "int8")],
    "chat": [(target, "int4") for target in ("coreml", "onnx", "executorch", "genai", "llm-runner")],
}
# A host's settings and a report may change their form, so only what the release computes with is hashed.
HASHED = ("coreml", "onnx", "executorch", "genai", "llm-runner", "qnn", "coreai", "host", "golden", "calibration")
HASHED += ("quantization", "int4")


def outcome(project, graphs, built_for, recipe, is_gated):
    target = target_named(built_for)
    release = {"target": target.runtime_of or built_for, "graphs": dict.fromkeys(graphs, recipe)}
    project.set("releases", {"app": release | ({"runtime": built_for} if target.runtime_of else {})})
    artifacts = [target.artifact.format(graph=graph, recipe=recipe) for graph in graphs]
    (project / "results/parity/app.json").unlink(missing_ok=True)
    try:
        for path in ["results/release/app"] if is_gated else artifacts:
            project.build(path)
    except KilnError as error:
        if "the gate failed" not in str(error):
            return str(error)
    if not is_gated:
        return "built"
    report = project.json("results/parity/app.json")
    return {key: report[key] for key in ("verdict", "reasons", "metrics")}


def record(task, folder):
    project, found = MAKERS[task](folder), {}
    graphs = list(yaml.safe_load((project / "config.yaml").read_text())["graphs"])
    gated = [*([] if task == "chat" else GATED), *FURTHER.get(task, [])]
    for target, recipe in [*gated, *([] if task in ("chat", "ctc") else UNGATED)]:
        found[f"{target} {recipe}"] = outcome(project, graphs, target, recipe, (target, recipe) in gated)
    for path in sorted(path for name in HASHED for path in (project / "results" / name).rglob("*")):
        if path.is_file() and path.name not in ("host.json", ".snakemake_timestamp"):
            found[str(path.relative_to(folder))] = hashlib.md5(path.read_bytes()).hexdigest()
    return found


if __name__ == "__main__":
    output, *tasks = sys.argv[1:]
    in_process.forks_every_job = True
    records = {}
    for task in tasks or MAKERS:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            records[task] = record(task, Path(scratch))
        Path(output).write_text(json.dumps(records, indent=1) + "\n")
