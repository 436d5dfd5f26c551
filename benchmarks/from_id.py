"""Takes models from their ids to ONNX with edgekiln and with optimum-cli, and gives time, size and error.

optimum needs an older transformers, so `make bench` installs it into an environment of its own.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import samples
from harness import build, init, megabytes, spread, timed

# Each with the samples that it needs.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": None,
    "cross-encoder/ms-marco-MiniLM-L-6-v2": None,
    "microsoft/resnet-50": samples.images,
    "facebook/dinov2-small": samples.images,
    "google/flan-t5-small": None,
    "openai/whisper-tiny": samples.clips,
}

# optimum's first file, which for two parts is the encoder, against its own environment's library on one input.
_ERROR = """
import sys, numpy as np, onnxruntime, torch, transformers
from pathlib import Path
name, folder, images = sys.argv[1:]
file = next(path for each in ("encoder_model", "model") if (path := Path(folder, each + ".onnx")).exists())
session = onnxruntime.InferenceSession(file)
config, takes = transformers.AutoConfig.from_pretrained(name), [each.name for each in session.get_inputs()]
model = getattr(transformers, config.architectures[0]).from_pretrained(name)
if "input_ids" in takes:
    given = transformers.AutoTokenizer.from_pretrained(name)("What is on?", "The kettle is on.", return_tensors="pt")
elif "pixel_values" in takes:
    image = transformers.image_utils.load_image(str(min(Path(images).rglob("*.jpg"))))
    given = transformers.AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")
else:
    tone = np.sin(np.arange(48000) ** 1.2 / 50)
    given = transformers.AutoFeatureExtractor.from_pretrained(name)(tone, sampling_rate=16000, return_tensors="pt")
given = {key: given[key] for key in takes}
with torch.no_grad():
    expected = (model.get_encoder() if config.is_encoder_decoder else model)(**given)[0].numpy()
actual = session.run(None, {key: value.numpy() for key, value in given.items()})[0]
Path(folder, "error").write_text(str(np.linalg.norm(actual - expected) / np.linalg.norm(expected)))
"""


def row(model: str, optimum_cli: Path, rounds: int) -> float:
    """Gives the ratio of the times."""
    ours, theirs = [], []
    # optimum refuses its own guess of a reranker's task.
    task = ["--task", "text-classification", "--library-name", "transformers"] * model.startswith("cross-encoder/")
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            scratch, project, exported = Path(folder), Path(folder, "app"), Path(folder, "exported")
            given = ["--samples", write(scratch / "samples")] if (write := MODELS.get(model)) else []
            started = init(project, "--model", model, "--target", "onnx", "--no-int8", *given)
            built = build("results/release/android", project)
            ours.append(started.seconds + built.seconds)
            export = [str(optimum_cli), "export", "onnx", "--model", model, *task, str(exported)]
            theirs.append(timed(export, scratch).seconds)
            if len(ours) == rounds:
                python, release = str(optimum_cli.with_name("python")), project / "results/release/android"
                timed([python, "-c", _ERROR, model, str(exported), str(scratch / "samples")], scratch)
                sizes = f"{megabytes(release) - megabytes(release / 'golden'):.0f} / {megabytes(exported):.0f}"
                error = json.loads((release / "parity.json").read_bytes())["metrics"]["rel_l2_mean"]
                errors = f"{error:.0e} / {float((exported / 'error').read_text()):.0e}"
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    steps = f"init {started.seconds:.0f}, {built.longest_steps()}"
    cells = [Path(model).name, *map(spread, (ours, theirs, ratios)), sizes, errors, steps]
    print(f"| {' | '.join(cells)} |", flush=True)
    return statistics.median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("optimum_cli", type=lambda given: Path(given).absolute())
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print("| Model | edgekiln, s | optimum-cli, s | Ratio | MB | Relative error | Longest steps, s |")
    print("|---|---|---|---|---|---|---|")
    ratios = [row(model, given.optimum_cli, given.rounds) for model in given.models]
    print(f"| Mean | | | {statistics.fmean(ratios):.2f} | | | |")


if __name__ == "__main__":
    main()
