"""Errors of several published encoders in fp16 and int8, from which the default gates come. Arguments pick models."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ROOT

MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": {},
    "intfloat/e5-small-v2": {"head": "pooled"},
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": {"head": "sequence-classification"},
}
RELEASES = {
    "apple": {"target": "coreml", "graphs": {"static": "fp16"}},
    "android": {"target": "onnx", "graphs": {"dynamic": "int8"}},
}


def row(name: str, project: Path) -> str:
    """`project` has the two releases built. Of a package's variants, the worst counts."""
    cells = [name]
    for release in RELEASES:
        parity = json.loads((project / f"results/parity/{release}.json").read_bytes())
        (graph,) = parity["graphs"].values()
        results = [graph, *graph["variants"].values()]
        groups = [group for each in results for scores in each["functions"].values() for group in _judged(scores)]
        spared = {trial["name"] for each in results for trial in each["unstable"]}
        mean, worst = (max(each["metrics"][key] for each in results) for key in ("rel_l2_mean", "rel_l2_max"))
        unstable = f" ({len(spared)} unstable, up to {worst:.2g})" if spared else ""
        cells += [f"{mean:.2g}", f"{max(group['rel_l2_max'] for group in groups):.2g}{unstable}", parity["verdict"]]
    return f"| {' | '.join(cells)} |"


def _judged(scores: dict) -> list[dict]:
    return list(scores.get("stable", {}).values()) or [scores["metrics"]]


def main() -> None:
    print("| Model | fp16 mean | fp16 worst | Gate | int8 mean | int8 worst | Gate |\n|---|---|---|---|---|---|---|")
    for source in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            project = Path(folder)
            shutil.copy(ROOT / "Snakefile", project)
            samples = {split: str(ROOT / f"data/{split}.txt") for split in ("calibration", "evaluation")}
            config = {
                "models": {"model": {"source": source} | samples | MODELS.get(source, {})},
                "graphs": {"static": {"model": "model", "buckets": [32, 64, 128]}, "dynamic": {"model": "model"}},
                "releases": RELEASES,
            }
            (project / "config.yaml").write_text(json.dumps(config))
            # A gate that fails is a row like any other.
            subprocess.run([sys.executable, "-m", "snakemake", "-j2", "--keep-going"], cwd=project, check=False)
            print(row(source.partition("/")[2], project), flush=True)


if __name__ == "__main__":
    main()
