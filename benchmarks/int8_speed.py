"""The searched int8 against fp32 and the plain recipe, in turns, at 128 tokens. Arguments name other encoders."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import DEFAULT, ROOT

from edgekiln.host.release.golden import load_golden
from edgekiln.host.runner import DYNAMIC, open_runner
from edgekiln.parity.measuring.costs import latency_of, rounds_ms
from edgekiln.registry import target_named

RELEASES = {"android": "onnx", "edge": "executorch"}
# The default model is timed as the default project releases it.
OWN_GATES = {(str(DEFAULT.source), "edge"): {"rel_l2_mean": 0.04}}
FORMS = (("encoder", "fp32"), ("encoder", "int8"), ("encoder_plain", "int8"))


def artifact(target: str, graph: str, recipe: str) -> str:
    return target_named(target).artifact.format(graph=graph, recipe=recipe)


def build(source: str, project: Path) -> None:
    shutil.copy(ROOT / "Snakefile", project)
    samples = {split: str(ROOT / f"data/{split}.txt") for split in ("calibration", "evaluation")}
    gates = {name: {"size_ratio": 0.35} | OWN_GATES.get((source, name), {}) for name in RELEASES}
    config = {
        "models": {"model": {"source": source} | samples},
        "graphs": {"encoder": {"model": "model"}, "encoder_plain": {"model": "model", "quantization": "plain"}},
        "releases": {
            name: {"target": target, "graphs": {"encoder": "int8"}, "gates": gates[name]}
            for name, target in RELEASES.items()
        },
    }
    (project / "config.yaml").write_text(json.dumps(config))
    plain = [artifact(target, *FORMS[-1]) for target in RELEASES.values()]
    subprocess.run([sys.executable, "-m", "snakemake", "-j2", "-k", "all", *plain], cwd=project, check=False)


def report(name: str, project: Path) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    for release, target in RELEASES.items():
        parity = json.loads((project / f"results/parity/{release}.json").read_bytes())
        inputs = load_golden(project / f"results/golden/{target}/encoder_int8", DYNAMIC, "inputs")
        runners = [open_runner(target_named(target).runner, project / artifact(target, *form), {}) for form in FORMS]
        fp32, ours, plain = rounds_ms(*(partial(runner.run, DYNAMIC, inputs) for runner in runners))
        speeds = latency_of(ours, fp32), latency_of(plain, fp32), latency_of(ours, plain)
        ratios = ["{:.2f} ({:.2f} to {:.2f})".format(each.speedup, *each.speedup_spread or ()) for each in speeds]
        cells = [
            name,
            target,
            parity["verdict"],
            f"{parity['metrics']['rel_l2_mean']:.3f}",
            f"{speeds[0].fp32_ms:.0f}",
        ]
        print(f"| {' | '.join([*cells, *ratios])} |", flush=True)


def main() -> None:
    print("| Model | Target | Gate | rel_l2_mean | fp32, ms | Searched / fp32 | Plain / fp32 | Searched / plain |")
    print("|---|---|---|---|---|---|---|---|")
    for source in sys.argv[1:] or [str(DEFAULT.source), "google-bert/bert-base-uncased"]:
        with tempfile.TemporaryDirectory() as folder:
            build(source, Path(folder))
            report(source.partition("/")[2], Path(folder))


if __name__ == "__main__":
    main()
