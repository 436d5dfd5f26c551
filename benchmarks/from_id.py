"""Takes models from their ids to ONNX with edgekiln and with optimum-cli, and gives time, size and error.

optimum needs an older transformers, so install it into an environment of its own.
"""

import argparse
import json
import sys
from pathlib import Path

from harness import megabytes, timed

# Each with the samples that it needs.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": None,
    "cross-encoder/ms-marco-MiniLM-L-6-v2": None,
    "microsoft/resnet-50": "images",
    "facebook/dinov2-small": "images",
    "google/flan-t5-small": None,
    "openai/whisper-tiny": "clips",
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("optimum_cli", "images", "clips", "scratch"):
        parser.add_argument(name, type=lambda given: Path(given).absolute())
    parser.add_argument("models", nargs="*", default=list(MODELS))
    given = parser.parse_args()
    given.scratch.mkdir(exist_ok=True)
    print("| Model | Seconds | MB | Error |\n|---|---|---|---|")
    for model in given.models:
        project, theirs = (given.scratch / f"{Path(model).name}{side}" for side in ("", "-optimum"))
        samples = ["--samples", str(getattr(given, kind))] if (kind := MODELS.get(model)) else []
        init = [str(Path(sys.executable).with_name("edgekiln")), "init", str(project), "--model", model, *samples]
        seconds = timed(init, given.scratch).seconds
        seconds += timed([sys.executable, "-m", "snakemake", "-call", "results/release/android"], project).seconds
        release = project / "results/release/android"
        size = megabytes(release) - megabytes(release / "golden")
        error = json.loads((release / "parity.json").read_bytes())["metrics"]["rel_l2_mean"]
        task = ["--task", "text-classification", "--library-name", "transformers"] * model.startswith(
            "cross-encoder/"
        )  # It refuses its own guess.
        export = timed([str(given.optimum_cli), "export", "onnx", "--model", model, *task, str(theirs)], given.scratch)
        python = str(given.optimum_cli.with_name("python"))
        timed([python, "-c", _ERROR, model, str(theirs), str(given.images)], given.scratch)
        print(
            f"| {Path(model).name} | {seconds:.0f} / {export.seconds:.0f} | {size:.0f} / {megabytes(theirs):.0f} "
            f"| {error:.0e} / {float((theirs / 'error').read_text()):.0e} |",
            flush=True,
        )


main()
