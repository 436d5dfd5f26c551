"""The searched int8 of the default model on each target, beside the plain recipe. About half an hour."""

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
from edgekiln.registry import TARGETS

SIZE_GATES = {"onnx": 0.35, "executorch": 0.35, "coreml": 0.3}  # Core ML's is 60% of fp16.


def configure(project: Path, targets: list[str]) -> dict[str, tuple[str, str]]:
    """Gives each release's target and graph."""
    for name in ("Snakefile", "data", "profiles"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, project / name)
    config = yaml.safe_load((ROOT / "config.yaml").read_text())
    config["graphs"] |= {f"{name}_plain": graph | {"quantization": "plain"} for name, graph in config["graphs"].items()}
    releases = {
        f"{target}{suffix}": (target, ("encoder_static" if target == "coreml" else "encoder") + suffix)
        for target in targets
        for suffix in ("", "_plain")
    }
    config["releases"] = {
        name: {
            "target": target,
            "graphs": {graph: "int8"},
            "gates": {} if "plain" in name else {"size_ratio": SIZE_GATES[target]},
        }
        for name, (target, graph) in releases.items()
    }
    (project / "config.yaml").write_text(yaml.safe_dump(config))
    return releases


def row(project: Path, name: str, target: str, graph: str, texts: MaskedTexts) -> str:
    parity = json.loads((project / f"results/parity/{name}.json").read_bytes())
    size, (artifact,) = parity["graphs"][graph]["size"], parity["artifacts"]
    host_files = project / "results/host" / (f"{graph}_fp16" if target == "coreml" else f"dynamic/{graph}")
    host = open_host(host_files, open_runner(TARGETS[target].runner, project / artifact, {}), truncate=False)
    timed = list(json.loads((project / f"logs/latency/{name}.json").read_bytes())["graphs"][graph].values())
    cells = [
        f"{target}, {'plain' if 'plain' in name else 'searched'}",
        f"{size['size_mb']:.0f} ({size['size_ratio']:.1%})",
        f"{parity['metrics']['rel_l2_mean']:.3f}",
        f"{max(scores['metrics']['rel_l2_mean'] for scores in parity['functions'].values()):.3f}",
        f"{texts.agreement(host):.1%}",
        f"{timed[-1]['latency_ms']:.0f} ({timed[-1]['speedup']:.2f}x)" if timed else "emulated",
        parity["verdict"],
    ]
    return f"| {' | '.join(cells)} |"


def report(project: Path, releases: dict[str, tuple[str, str]]) -> None:
    texts = MaskedTexts()
    print("| Recipe | MB (of fp32) | rel_l2_mean | Worst function | Masked top-1 | ms (speed-up) | Gate |")
    print("|---|---|---|---|---|---|---|")
    for name, (target, graph) in releases.items():
        print(row(project, name, target, graph, texts), flush=True)
    print(f"\n{texts.count} masked tokens.")
    for job in map(json.loads, (project / "logs/jobs.jsonl").read_text().splitlines()):
        if job["action"] == "built" and job["step"] in ("sensitivity", "decide", "executorch_lower"):
            print(f"{job['output']}: {job['seconds']:.0f} s, {job['peak_mb']} MB")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        releases = configure(project, sys.argv[1:] or list(SIZE_GATES))
        # A gate that fails is a row like any other.
        subprocess.run([sys.executable, "-m", "snakemake", "-j2", "--keep-going", "--quiet"], cwd=project, check=False)
        report(project, releases)


if __name__ == "__main__":
    main()
