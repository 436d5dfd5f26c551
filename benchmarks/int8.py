"""The searched int8 of the default model on each target, beside the plain recipe. Arguments pick rows."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from harness import ROOT
from masked import MaskedTexts

from edgekiln.host.hosts import open_host
from edgekiln.host.runner import open_runner
from edgekiln.registry import target_named

# Each row's target, graph and gates. Core ML's size gate is 60% of fp16.
RELEASES = {
    "onnx": ("onnx", "encoder", {"size_ratio": 0.35}),
    "onnx_bold": ("onnx", "encoder_bold", {"size_ratio": 0.35}),
    "onnx_loose": ("onnx", "encoder_loose", {"rel_l2_mean": 0.08}),
    "onnx_plain": ("onnx", "encoder_plain", {}),
    "executorch": ("executorch", "encoder", {"size_ratio": 0.35, "rel_l2_mean": 0.04}),
    "executorch_plain": ("executorch", "encoder_plain", {}),
    "coreml": ("coreml", "encoder_static", {"size_ratio": 0.3}),
    "coreml_plain": ("coreml", "encoder_static_plain", {}),
}


def configure(project: Path, names: list[str]) -> None:
    for name in ("Snakefile", "data", "profiles"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, project / name)
    config = yaml.safe_load((ROOT / "config.yaml").read_text())
    for name, graph in list(config["graphs"].items()):
        for variant, quantization in {"bold": {"margin": 0.95}, "loose": {}, "plain": "plain"}.items():
            config["graphs"][f"{name}_{variant}"] = graph | {"quantization": quantization}
    chosen = {name: RELEASES[name] for name in names}
    config["releases"] = {
        name: {"target": target, "graphs": {graph: "int8"}, "gates": gates}
        for name, (target, graph, gates) in chosen.items()
    }
    (project / "config.yaml").write_text(yaml.safe_dump(config))


def row(project: Path, name: str, texts: MaskedTexts) -> str:
    target, graph, _ = RELEASES[name]
    parity = json.loads((project / f"results/parity/{name}.json").read_bytes())
    size, (artifact,) = parity["graphs"][graph]["size"], parity["artifacts"]
    host_files = project / "results/host" / (f"{graph}_fp16" if target == "coreml" else f"dynamic/{graph}")
    host = open_host(host_files, open_runner(target_named(target).runner, project / artifact, {}), truncate=False)
    timed = list(json.loads((project / f"logs/latency/{name}.json").read_bytes())["graphs"][graph].values())
    cells = [
        name.replace("_", ", "),
        f"{size['size_mb']:.0f} ({size['size_ratio']:.1%})",
        f"{parity['metrics']['rel_l2_mean']:.3f}",
        f"{max(scores['metrics']['rel_l2_mean'] for scores in parity['functions'].values()):.3f}",
        f"{texts.agreement(host):.1%}",
        f"{timed[-1]['latency_ms']:.0f} ({timed[-1]['speedup']:.2f}x)" if timed else "emulated",
        parity["verdict"],
    ]
    return f"| {' | '.join(cells)} |"


def report(project: Path, names: list[str]) -> None:
    texts = MaskedTexts()
    print("| Recipe | MB (of fp32) | rel_l2_mean | Worst function | Masked top-1 | ms (speed-up) | Gate |")
    print("|---|---|---|---|---|---|---|")
    for name in names:
        print(row(project, name, texts), flush=True)
    print(f"\n{texts.count} masked tokens.")
    for job in map(json.loads, (project / "logs/jobs.jsonl").read_text().splitlines()):
        if job["action"] == "built" and job["step"] in (
            "sensitivity",
            "decide",
            "executorch_convert",
            "executorch_lower",
        ):
            print(f"{job['output']}: {job['seconds']:.0f} s, {job['peak_mb']} MB")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        names = sys.argv[1:] or list(RELEASES)
        configure(project, names)
        # A gate that fails is a row like any other.
        subprocess.run([sys.executable, "-m", "snakemake", "-j2", "--keep-going", "--quiet"], cwd=project, check=False)
        report(project, names)


if __name__ == "__main__":
    main()
