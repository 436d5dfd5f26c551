"""Runs an image classifier or encoder. The artifact takes RGB values of 0 to 255, and normalises them itself."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from edgekiln.errors import KilnError
from edgekiln.host.base import Host
from edgekiln.host.files import HOST_FILE, ImageFile
from edgekiln.host.functions import Functions
from edgekiln.host.images import MAX_PIXELS, Picture, read_image
from edgekiln.host.runner import Arrays, Runner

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
    def instructions(cls, folder: Path) -> list[str]:
        settings = ImageFile.load(folder / HOST_FILE)
        if isinstance(settings.resize, int):
            size = f"a shorter side of {settings.resize}"
        else:
            size = f"a height of {settings.resize[0]} and a width of {settings.resize[1]}"
        return [
            f"Turn the picture upright, resize it to {size} ({_FILTERS[settings.resample]}), and cut out its centre.",
            "`image` is RGB from 0 to 255: the artifact normalises it. A classifier's labels are in `host.json`.",
        ]

    def classify(self, image: Picture) -> np.ndarray:
        """Gives a probability for each of `labels`, or a regression's value. An image is a file or a PIL image."""
        if not self.labels:
            raise KilnError("This release is an image encoder, and has no labels. Use encode().")
        return self.run(image)["logits" if self.settings.is_regression else "probabilities"]

    def encode(self, image: Picture) -> np.ndarray:
        """Gives the embedding or the hidden states; of a classifier, the logits."""
        return self.run(image)[self.settings.output]

    def run(self, image: Picture) -> Arrays:
        outputs = self.functions.call(1, {IMAGE: pixels_of(read_image(image), self.settings)})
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
