"""Runs an image classifier or encoder. The artifact takes RGB values of 0 to 255, and normalises them itself."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from edgekiln.errors import KilnError
from edgekiln.host.base import Host
from edgekiln.host.files import HOST_FILE, ImageFile
from edgekiln.host.functions import Functions
from edgekiln.host.images import MAX_PIXELS, Picture, read_image
from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import Arrays, Runner
from edgekiln.host.vectors import Input, Observed, tied_labels

IMAGE = "image"
_FILTERS = ("nearest", "Lanczos", "bilinear", "bicubic", "box", "Hamming")  # By Pillow's numbers.


def pixels_of(image: Image.Image, settings: ImageFile) -> np.ndarray:
    """Gives the prepared picture, float32 [1, 3, height, width]."""
    if isinstance(side := settings.resize, int):
        longer = int(side * max(image.size) / min(image.size))
        width, height = (side, longer) if image.width <= image.height else (longer, side)
    else:
        height, width = side
    if width * height > MAX_PIXELS:
        raise KilnError(f"An image of {image.width} x {image.height} is too narrow to be resized. Crop it.")
    margins = height - settings.size[0], width - settings.size[1]
    top, left = (round(margin / 2) if settings.rounds_crop else margin // 2 for margin in margins)
    resized = image.convert("RGB").resize((width, height), settings.resample)
    cut = resized.crop((left, top, left + settings.size[1], top + settings.size[0]))
    return np.ascontiguousarray(np.asarray(cut, np.float32).transpose(2, 0, 1)[None])


class ImageHost(Host):
    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        super().__init__(runner)
        self.functions = Functions(runner)
        self.settings = ImageFile.load(folder / HOST_FILE)
        self.labels = self.settings.labels or []

    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        settings = ImageFile.load(folder / HOST_FILE)
        if isinstance(settings.resize, int):
            size = f"a shorter side of {settings.resize}, with the longer side rounded down"
        else:
            size = f"a height of {settings.resize[0]} and a width of {settings.resize[1]}"
        halved = "to the nearest even number" if settings.rounds_crop else "down"
        steps = [
            "Turn the picture upright by its EXIF data, and lay any transparent parts on white.",
            f"Resize it to {size}. The filter is Pillow 13's {_FILTERS[settings.resample]}.",
            f"Cut out the centre, {settings.size[0]} high and {settings.size[1]} wide. Half a pixel rounds {halved}.",
            "`image` is the planes of red, green and blue, from 0 to 255. The artifact normalises them.",
        ]
        scores = "logits" if settings.is_regression else "probabilities"
        return steps + [f"`{scores}` has a value for each of the `labels` in `host.json`."] * bool(settings.labels)

    @classmethod
    def client_calls(cls, folder: Path) -> dict[str, str]:
        call = "classify(file)" if ImageFile.load(folder / HOST_FILE).labels else "encode(file)"
        return dict.fromkeys(("kotlin", "swift"), call)

    @property
    def label_names(self) -> list[str]:
        return self.labels

    def classify(self, image: Picture) -> np.ndarray:
        """Gives a probability for each of `labels`, or a regression's value. An image is a file or a PIL image."""
        if not self.labels:
            raise KilnError("This release is an image encoder, and has no labels. Use encode().")
        return self.run(image)["logits" if self.settings.is_regression else "probabilities"]

    def encode(self, image: Picture) -> np.ndarray:
        """Gives the embedding or the hidden states; of a classifier, the logits."""
        return self.run(image)[self.settings.output]

    def run(self, image: Picture) -> Arrays:
        return self._call(pixels_of(read_image(image), self.settings))

    def observe(self, given: Input, folder: Path) -> Observed:
        pixels = pixels_of(read_image(folder / str(given.file)), self.settings)
        scores = self._call(pixels)
        values = scores.pop(self.settings.output)
        if not self.labels:
            return Observed({self.settings.output: values}, prepared={"pixels": pixels})
        best, ties = self.labels[int(values.argmax())], partial(tied_labels, values[None], self.labels.__getitem__)
        return Observed({"logits": values}, scores, {"pixels": pixels}, answer=[best], ties=ties)

    def _call(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        outputs = self.functions.call(1, {IMAGE: pixels})
        return {name: values[0].astype(np.float32) for name, values in outputs.items()}

    def answer(self, path: str) -> dict[str, Any]:
        """Gives what `edgekiln run` prints."""
        if not self.labels:
            output = self.encode(path)
            return {"shape": list(output.shape), self.settings.output: output.tolist()}
        shares = self.classify(path)
        best = np.argsort(-shares, kind="stable")[:5]
        field = "score" if self.settings.is_regression else "probability"
        return {"labels": [{"label": self.labels[i], field: round(float(shares[i]), 4)} for i in best]}
