"""The plain script against edgekiln: same checkpoint, same calibration texts, same two cores."""

import statistics
import sys
import tempfile
from pathlib import Path

from harness import DEFAULT, PACKAGE, ROOT, Run, build, make_project, megabytes, save_checkpoint, timed

BUCKETS = ([32, 64, 128], [16, 32, 48, 64, 96, 128, 192, 256])


def plain(project: Path, checkpoint: Path, buckets: list[int]) -> Run:
    arguments = [DEFAULT.source, DEFAULT.revision, checkpoint, "calibration.txt", "plain.mlpackage", *buckets]
    return timed([sys.executable, str(ROOT / "benchmarks/plain_export.py"), *map(str, arguments)], project)


def report_floor(project: Path, checkpoint: Path, theirs: Run) -> None:
    """Without Snakemake's own start, which `report_idle` times."""
    arguments = [DEFAULT.source, DEFAULT.revision, checkpoint, "calibration.txt", "floor.bin"]
    least = timed([sys.executable, str(ROOT / "benchmarks/floor.py"), *map(str, arguments)], project).seconds
    print(f"| floor.py | {theirs.seconds:.0f} | {least:.1f} | {theirs.seconds / least:.1f}x | | | |", flush=True)


def report(case: str, project: Path, theirs: Run) -> None:
    ours = build(PACKAGE, project)
    kept = megabytes(project / "results") + megabytes(project / ".dvc/cache")
    print(
        f"| {case} | {theirs.seconds:.0f} | {ours.seconds:.1f} | {theirs.seconds / ours.seconds:.1f}x "
        f"| {theirs.peak_mb:.0f} / {ours.peak_mb:.0f} "
        f"| {megabytes(project / 'plain.mlpackage'):.1f} / {megabytes(project / PACKAGE):.1f} | {kept:.0f} |",
        flush=True,
    )


def report_idle(project: Path) -> None:
    """Nothing to do, against a Snakefile that has one rule and nothing to do either."""
    (project / "Idle.smk").write_text('rule all:\n    input: "Idle.smk"\n')
    cases = {
        "Snakemake alone": lambda: timed([sys.executable, "-m", "snakemake", "-j2", "-s", "Idle.smk"], project),
        "nothing changed": lambda: build(PACKAGE, project),
        "every file touched": lambda: [path.touch() for path in project.rglob("*")] and build(PACKAGE, project),
    }
    rounds = [[case().seconds for case in cases.values()] for _ in range(5)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    print("\n| Nothing to do | Seconds | Ratio |\n|---|---|---|")
    for name, seconds in zip(cases, medians, strict=True):
        print(f"| {name} | {seconds:.1f} | {seconds / medians[0]:.2f} |")


def main() -> None:
    print("| Case | Plain, s | edgekiln, s | Ratio | Peak MB, plain / edgekiln | Package MB | Results and cache, MB |")
    print("|---|---|---|---|---|---|---|")
    for buckets in BUCKETS:
        with tempfile.TemporaryDirectory() as folder:
            project = make_project(Path(folder), buckets, {"glob": "checkpoints/step_*.pt"})
            save_checkpoint(project / "checkpoints/step_1.pt", seed=1)
            # The script keeps nothing between runs, so one timing serves both cases.
            theirs = plain(project, project / "checkpoints/step_1.pt", buckets)
            report(f"nothing cached, {len(buckets)} buckets", project, theirs)
            save_checkpoint(project / "checkpoints/step_2.pt", seed=2)
            report(f"new checkpoint, {len(buckets)} buckets", project, theirs)
            if buckets is BUCKETS[0]:
                report_floor(project, project / "checkpoints/step_2.pt", theirs)
            else:
                report_idle(project)


if __name__ == "__main__":
    main()
