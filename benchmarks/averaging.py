"""Peak memory of averaging 2 and 20 checkpoints of the default model."""

import tempfile
from pathlib import Path

from harness import build, make_project, save_checkpoint


def main() -> None:
    print("| Checkpoints | Peak MB | Seconds |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        for step in (1, 2):
            save_checkpoint(project / f"checkpoints/step_{step}.pt", seed=step)
        for step in range(3, 21):  # Links spare 11 GB of disk. Each is still opened and mapped on its own.
            (project / f"checkpoints/step_{step}.pt").hardlink_to(project / f"checkpoints/step_{step - 2}.pt")
        for count in (2, 20):
            make_project(project, [32], {"glob": "checkpoints/step_*.pt", "average_last": count})
            build("results/layouts/modernbert.json", project)
            run = build("results/weights/modernbert/model.safetensors", project)
            print(f"| {count} | {run.peak_mb:.0f} | {run.seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
