"""A new checkpoint to the default model's .pte, by linking and by lowering it again."""

import json
import tempfile
from pathlib import Path

from harness import build, make_project, save_checkpoint

PROGRAM = "results/executorch/encoder_fp32.pte"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        project = make_project(Path(folder), [32], {"glob": "checkpoints/step_*.pt"})
        config, seconds = json.loads((project / "config.yaml").read_text()), []
        for step, route in enumerate(("link", "link", "plain"), 1):
            config["graphs"] = {"encoder": {"model": "modernbert", "executorch": {"route": route}}}
            (project / "config.yaml").write_text(json.dumps(config))
            save_checkpoint(project / f"checkpoints/step_{step}.pt", seed=step)
            seconds.append(build(PROGRAM, project).seconds)
        first, linked, plain = seconds
        print("| First build, s | New checkpoint: linked, s | Lowered again, s | Ratio |\n|---|---|---|---|")
        print(f"| {first:.0f} | {linked:.0f} | {plain:.0f} | {plain / linked:.1f}x |")


if __name__ == "__main__":
    main()
