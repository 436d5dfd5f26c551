"""The plain script against edgekiln: same checkpoint, same calibration texts, same two cores."""

import statistics
import sys
import tempfile
from pathlib import Path

from harness import (
    DEFAULT,
    PACKAGE,
    RELEASED,
    ROOT,
    Run,
    build,
    last_release,
    make_project,
    megabytes,
    save_checkpoint,
    timed,
)

BUCKETS = ([32, 64, 128], [16, 32, 48, 64, 96, 128, 192, 256])


def plain(project: Path, checkpoint: Path, buckets: list[int]) -> Run:
    arguments = [DEFAULT.source, DEFAULT.revision, checkpoint, "calibration.txt", "plain.mlpackage", *buckets]
    return timed([sys.executable, str(ROOT / "benchmarks/plain_export.py"), *map(str, arguments)], project)


def report(case: str, theirs: Run, project: Path, earlier: Path, released: Path) -> None:
    """`earlier` is a twin of the project, which the `released` library builds."""
    ours, before = build(PACKAGE, project), build(PACKAGE, earlier, released)
    print(
        f"| {case} | {theirs.seconds:.0f} | {ours.seconds:.1f} | {theirs.seconds / ours.seconds:.1f}x "
        f"| {before.seconds:.1f} | {theirs.peak_mb:.0f} / {ours.peak_mb:.0f} "
        f"| {megabytes(project / 'plain.mlpackage'):.1f} / {megabytes(project / PACKAGE):.1f} |",
        flush=True,
    )


def report_idle(project: Path) -> None:
    """Nothing to do, against a Snakefile that has one rule and nothing to do either."""
    (project / "Idle.smk").write_text('rule all:\n    input: "Idle.smk"\n')
    cases = {
        "Snakemake alone": lambda: timed([sys.executable, "-m", "snakemake", "-j2", "-s", "Idle.smk"], project),
        "nothing changed": lambda: build(PACKAGE, project),
        "every file touched": lambda: [path.touch() for path in project.parent.rglob("*")] and build(PACKAGE, project),
    }
    rounds = [[case().seconds for case in cases.values()] for _ in range(5)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    print("\n| Nothing to do | Seconds | Ratio |\n|---|---|---|")
    for name, seconds in zip(cases, medians, strict=True):
        print(f"| {name} | {seconds:.1f} | {seconds / medians[0]:.2f} |")


def main() -> None:
    print(f"| Case | Plain, s | edgekiln, s | Ratio | At {RELEASED}, s | Peak MB, plain / edgekiln | Package MB |")
    print("|---|---|---|---|---|---|---|")
    for buckets in BUCKETS:
        with tempfile.TemporaryDirectory() as folder:
            released, checkpoints = last_release(Path(folder)), {"glob": "../checkpoints/step_*.pt"}
            project = make_project(Path(folder, "now"), buckets, checkpoints)
            earlier = make_project(Path(folder, "then"), buckets, checkpoints, released)
            save_checkpoint(first := Path(folder, "checkpoints/step_1.pt"), seed=1)
            theirs = plain(project, first, buckets)  # It keeps nothing between runs, so one timing serves both cases.
            report(f"nothing cached, {len(buckets)} buckets", theirs, project, earlier, released)
            save_checkpoint(first.with_name("step_2.pt"), seed=2)
            report(f"new checkpoint, {len(buckets)} buckets", theirs, project, earlier, released)
            if buckets is BUCKETS[-1]:
                report_idle(project)


if __name__ == "__main__":
    main()
