"""Times the slowest builds beside those of the last release, which it takes from git."""

import argparse
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import samples
import yaml
from harness import RELEASED, ROOT, Run, build, init, last_release, save_checkpoint, spread

from edgekiln.config.load import load_config

Runs = Iterator[Run]  # Each next one is a further round.


def first_int8_release(folder: Path, library: Path) -> Runs:
    for _ in count():
        shutil.rmtree(folder / "app", ignore_errors=True)
        init(folder / "app", library=library)
        yield build("results/release/android", folder / "app", library)


def whispers_gate(folder: Path, library: Path) -> Runs:
    given = ["--model", "openai/whisper-tiny", "--target", "coreml", "--samples", samples.clips(folder / "clips")]
    init(folder / "app", *given, library=library)
    return _gates(folder / "app", library)


def smolvlms_gate(folder: Path, library: Path) -> Runs:
    init(folder / "app", "--example", "image-choice", library=library)
    questions = folder / "app/data/evaluation.jsonl"
    questions.write_text("".join(questions.read_text().splitlines(keepends=True)[::4]))
    return _gates(folder / "app", library)


def new_int4_checkpoint(folder: Path, library: Path) -> Runs:
    project, release = folder / "app", "results/release/edge"
    init(project, "--example", "chat", library=library)
    model = load_config(project / "config.yaml").models["smol"]
    config = yaml.safe_load((project / "config.yaml").read_text())
    if library == ROOT:  # The last release rounds and lowers each checkpoint as it does the first.
        build(release, project)
        shutil.copy(project / "results/int4/decoder.json", project / "allocation.json")
        config["graphs"]["decoder"]["quantization"]["start_from"] = "allocation.json"
    config["models"]["smol"]["checkpoints"] = {"glob": "checkpoints/step_*.pt"}
    (project / "config.yaml").write_text(yaml.safe_dump(config))
    for step in count(1):
        save_checkpoint(project / f"checkpoints/step_{step}.pt", step, model, "AutoModelForCausalLM")
        yield build(release, project, library)


def _gates(project: Path, library: Path) -> Runs:
    """Times the jobs that measure. The model's own answers are deleted first, so those jobs compute them too."""
    parity = "results/parity/apple.json"
    rules = ["measure", "measure_with_encoder"] if library == ROOT else ["measure"]
    build(parity, project, library, "--omit-from", *rules)
    while True:
        shutil.rmtree(project / ".edgekiln/references", ignore_errors=True)
        run = build(parity, project, library, "--forcerun", *rules)
        yield replace(run, seconds=run.seconds_of("measure"))


ROWS: dict[str, tuple[str, Callable[[Path, Path], Runs]]] = {
    "int8": ("A first searched int8 release of ModernBERT for ONNX", first_int8_release),
    "whisper": ("Whisper-tiny's emulated Core ML gate, on 6 clips", whispers_gate),
    "smolvlm": ("SmolVLM's emulated Core ML gate, on every fourth question of its example", smolvlms_gate),
    "int4": ("A new SmolLM2 checkpoint to a gated int4 `llm-runner` release", new_int4_checkpoint),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print(f"| Work | Now, s | At {RELEASED}, s | Ratio | Longest jobs now, s |\n|---|---|---|---|---|")
    for title, rounds_of in map(ROWS.__getitem__, given.rows):
        with tempfile.TemporaryDirectory() as now, tempfile.TemporaryDirectory() as then:
            in_turns = zip(rounds_of(Path(now), ROOT), rounds_of(Path(then), last_release(Path(then))), strict=True)
            runs = list(islice(in_turns, given.rounds))
        rounds = [(ours.seconds, theirs.seconds, ours.seconds / theirs.seconds) for ours, theirs in runs]
        cells = [title, *map(spread, zip(*rounds, strict=True)), runs[-1][0].longest_steps()]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
