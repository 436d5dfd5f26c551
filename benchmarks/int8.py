"""The searched int8 of the default model on each target, beside the plain recipe."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import yaml
from harness import ROOT, spread
from masked import MaskedTexts

from edgekiln.host.hosts import open_host
from edgekiln.host.release.golden import load_golden
from edgekiln.host.runner import DYNAMIC, open_runner
from edgekiln.parity.measuring.costs import rounds_ms
from edgekiln.registry import target_named

# Each row's target, graph and gates. Core ML's size gate is 60% of fp16.
RELEASES = {
    "onnx": ("onnx", "encoder", {"size_ratio": 0.35}),
    "onnx_plain": ("onnx", "encoder_plain", {}),
    "executorch": ("executorch", "encoder", {"size_ratio": 0.35, "rel_l2_mean": 0.04}),
    "executorch_plain": ("executorch", "encoder_plain", {}),
    "coreml": ("coreml", "encoder_static", {"size_ratio": 0.3}),
    "coreml_plain": ("coreml", "encoder_static_plain", {}),
}


def configure(project: Path) -> None:
    for name in ("Snakefile", "data", "profiles"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, project / name)
    config = yaml.safe_load((ROOT / "config.yaml").read_text())
    for name, graph in list(config["graphs"].items()):
        config["graphs"][f"{name}_plain"] = graph | {"quantization": "plain"}
    config["releases"] = {
        name: {"target": target, "graphs": {graph: "int8"}, "gates": gates}
        for name, (target, graph, gates) in RELEASES.items()
    }
    (project / "config.yaml").write_text(yaml.safe_dump(config))


def row(project: Path, name: str, texts: MaskedTexts) -> str:
    target, graph, _ = RELEASES[name]
    parity = json.loads((project / f"results/parity/{name}.json").read_bytes())
    size, (artifact,) = parity["graphs"][graph]["size"], parity["artifacts"]
    host_files = project / "results/host" / (f"{graph}_fp16" if target == "coreml" else f"dynamic/{graph}")
    host = open_host(host_files, open_runner(target_named(target).runner, project / artifact, {}), truncate=False)
    cells = [
        name.replace("_", ", "),
        f"{size['size_mb']:.0f} ({size['size_ratio']:.1%})",
        f"{parity['metrics']['rel_l2_mean']:.3f}",
        f"{texts.agreement(host):.1%}",
        parity["verdict"],
    ]
    return f"| {' | '.join(cells)} |"


def speed_row(project: Path, name: str) -> str:
    """Times the golden call, of 128 tokens, in turns."""
    target, forms = target_named(name), (("encoder", "fp32"), ("encoder", "int8"), ("encoder_plain", "int8"))
    inputs = load_golden(project / f"results/golden/{name}/encoder_int8", DYNAMIC, "inputs")
    paths = (project / target.artifact.format(graph=graph, recipe=recipe) for graph, recipe in forms)
    fp32, ours, plain = rounds_ms(
        *(partial(open_runner(target.runner, path, {}).run, DYNAMIC, inputs) for path in paths)
    )
    pairs = (fp32, ours), (fp32, plain), (plain, ours)
    ratios = [spread([slow / fast for slow, fast in zip(*pair, strict=True)]) for pair in pairs]
    return f"| {name} | {statistics.median(fp32):.0f} | {' | '.join(ratios)} |"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        configure(project := Path(folder))
        # A gate that fails is a row like any other.
        subprocess.run([sys.executable, "-m", "snakemake", "-j2", "--keep-going", "--quiet"], cwd=project, check=False)
        texts = MaskedTexts()
        print(f"| Recipe | MB (of fp32) | rel_l2_mean | Top-1 of {texts.count} masked | Gate |\n|---|---|---|---|---|")
        print(*(row(project, name, texts) for name in RELEASES), sep="\n", flush=True)
        os.environ["OMP_NUM_THREADS"] = "1"
        print("\n| Target | fp32, ms | Searched over fp32 | Plain over fp32 | Searched over plain |")
        print("|---|---|---|---|---|")
        print(*(speed_row(project, name) for name in ("onnx", "executorch")), sep="\n")


if __name__ == "__main__":
    main()
