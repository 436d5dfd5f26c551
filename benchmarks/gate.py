"""The gate of the default `apple` release after a new checkpoint, against one stock fp32 pass over its samples."""

import json
import sys
import tempfile
from pathlib import Path

from harness import DEFAULT, PACKAGE, ROOT, build, make_project, save_checkpoint, timed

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


def report(vendor_rounding: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        project, texts = make_project(Path(folder), [32, 64, 128], {"glob": "step_*.pt"}), ROOT / DEFAULT.evaluation
        config = json.loads((project / "config.yaml").read_text())
        config["models"]["modernbert"] |= {"calibration": str(ROOT / DEFAULT.calibration), "evaluation": str(texts)}
        config["graphs"]["encoder_static"]["coreml"] = {"vendor_rounding": vendor_rounding}
        config["releases"] = {"apple": {"target": "coreml", "graphs": {"encoder_static": "fp16"}}}
        (project / "config.yaml").write_text(json.dumps(config))
        save_checkpoint(project / "step_1.pt", seed=1)
        build(PACKAGE, project)
        arguments = map(str, (DEFAULT.source, DEFAULT.revision, "step_1.pt", texts))
        stock = timed([sys.executable, "-c", _STOCK_PASS, *arguments], project)
        ours, loop = build("results/parity/apple.json", project), float((project / "pass.txt").read_text())
        jobs = sum(json.loads(line)["seconds"] for line in (project / "logs/jobs.jsonl").read_text().splitlines())
        peaks = f"{stock.peak_mb:.0f} / {ours.peak_mb:.0f}"
        rows = {"Whole commands": (stock.seconds, ours.seconds), "The loop alone, and the gate's jobs": (loop, jobs)}
        for name, (theirs, gate) in rows.items():
            print(f"| {vendor_rounding} | {name} | {theirs:.1f} | {gate:.1f} | {gate / theirs:.1f} | {peaks} |")


def main() -> None:
    print("| `vendor_rounding` | Timed | Stock pass, s | Gate, s | Ratio | Peak MB, stock / gate |")
    print("|---|---|---|---|---|---|")
    report(vendor_rounding=True)
    report(vendor_rounding=False)


if __name__ == "__main__":
    main()
