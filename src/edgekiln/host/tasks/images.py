"""Runs an image classifier or encoder."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host.base import Host
from edgekiln.host.files import HOST_FILE, ImageFile
from edgekiln.host.functions import Functions
from edgekiln.host.images import Picture, read_image
from edgekiln.host.pixels import IMAGE, picture_steps, pixels_of
from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import Arrays, Runner
from edgekiln.host.vectors import Input, Observed, tied_labels


class ImageHost(Host):
    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        super().__init__(runner)
        self.functions = Functions(runner)
        self.settings = ImageFile.load(folder / HOST_FILE)
        self.labels = self.settings.labels or []

    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        settings = ImageFile.load(folder / HOST_FILE)
        scores = "logits" if settings.is_regression else "probabilities"
        reading = [f"`{scores}` has a value for each of the `labels` in `host.json`."] * bool(settings.labels)
        return picture_steps(settings) + reading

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
