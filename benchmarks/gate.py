"""Times a new checkpoint to the gated default `apple` release.

The whole build is set against the plain script's ungated export, and its gate against one stock pass over the samples.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from harness import DEFAULT, ROOT, build, make_project, save_checkpoint, spread, timed
from rebuild import plain

RELEASE, BUCKETS = "results/release/apple", [32, 64, 128]
_STOCK_PASS = """
import sys, time, torch, transformers
source, revision, checkpoint, texts = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(source, revision=revision)
model = transformers.AutoModel.from_pretrained(source, revision=revision)
model.load_state_dict(torch.load(checkpoint))
started = time.monotonic()
with torch.inference_mode():
    for text in open(texts).read().splitlines():
        model(**tokenizer(text, return_tensors="pt"))
open("pass.txt", "w").write(str(time.monotonic() - started))
"""


def one_round(project: Path, step: int) -> dict[str, float]:
    save_checkpoint(checkpoint := project / f"checkpoints/step_{step}.pt", seed=step)
    ours, theirs = build(RELEASE, project), plain(project, checkpoint, BUCKETS)
    arguments = map(str, (DEFAULT.source, DEFAULT.revision, checkpoint, ROOT / DEFAULT.evaluation))
    timed([sys.executable, "-c", _STOCK_PASS, *arguments], project)
    gate, loop = ours.seconds_of("measure", "diagnose", "gate"), float((project / "pass.txt").read_text())
    print(f"Round {step}, longest jobs in s: {ours.longest_steps()}", flush=True)
    return {
        "Plain script, ungated, s": theirs.seconds,
        "edgekiln, gated, s": ours.seconds,
        "The script's time over edgekiln's": theirs.seconds / ours.seconds,
        "One stock pass, s": loop,
        "The gate's jobs, s": gate,
        "The gate in stock passes": gate / loop,
        "The largest job, GB": ours.peak_mb / 1000,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    steps = range(1, parser.parse_args().rounds + 1)
    with tempfile.TemporaryDirectory() as folder:
        project = make_project(Path(folder, "app"), BUCKETS, {"glob": "checkpoints/step_*.pt"})
        config = json.loads((project / "config.yaml").read_text())
        config["releases"] = {"apple": {"target": "coreml", "graphs": {"encoder_static": "fp16"}}}
        (project / "config.yaml").write_text(json.dumps(config))
        save_checkpoint(project / "checkpoints/step_0.pt", seed=0)
        build(RELEASE, project)
        rounds = [one_round(project, step) for step in steps]
    print("| | Median (quartiles) |\n|---|---|")
    for name in rounds[0]:
        print(f"| {name} | {spread([each[name] for each in rounds])} |")


if __name__ == "__main__":
    main()
