"""Holds what a user's class says about the pictures that its module takes."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from edgekiln.tasks.pictures import PictureTask


class OwnPictureTask(PictureTask):
    labels: Sequence[str]
    size: tuple[int, int]  # The height and the width that the module takes.
    mean: Sequence[float] = (0, 0, 0)  # This and the next are for values from 0 to 1.
    std: Sequence[float] = (1, 1, 1)

    def prepare(self, image: Image.Image) -> torch.Tensor:
        """Gives [3, height, width]. Put your own transform here: edgekiln finds out what it does."""
        resized = image.convert("RGB").resize(self.size[::-1], Image.Resampling.BILINEAR)
        values = torch.tensor(np.asarray(resized)) / 255
        return ((values - torch.tensor(self.mean)) / torch.tensor(self.std)).permute(2, 0, 1)

    def process(self, image: Image.Image) -> np.ndarray:
        return np.ascontiguousarray(self.prepare(image), np.float32)[None]
