"""Finds out what a library's image processor does by watching it work, so that no processor needs code of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import numpy as np
from PIL import Image

from edgekiln.errors import KilnError
from edgekiln.host.files import ImageFile
from edgekiln.host.tasks.images import pixels_of

Processor = Callable[[Image.Image], np.ndarray]  # Gives [1, channels, height, width].

_PROBES = ((640, 400), (333, 517), (301, 300), (97, 61), (613, 389), (419, 733))  # Their margins are odd and even.


@dataclass(frozen=True)
class Preprocessing:
    settings: ImageFile
    channels: list[int]  # For each of the model's, which of red, green and blue it is.
    scale: np.ndarray  # This and the next are [channels, 1, 1].
    bias: np.ndarray

    def __call__(self, image: Image.Image) -> np.ndarray:
        return pixels_of(image, self.settings)[:, self.channels] * self.scale + self.bias


def observe(process: Processor, output: str) -> Preprocessing:
    """Refused unless the result gives the processor's own values on images of several shapes."""
    black, *primaries = (process(Image.new("RGB", (64, 64), name))[0] for name in ("black", "red", "lime", "blue"))
    gains = np.stack([(each - black)[:, 0, 0] / 255 for each in primaries], 1)
    channels = np.abs(gains).argmax(1).tolist()
    scale, bias = gains[range(len(gains)), channels][:, None, None], black[:, :1, :1]
    random = np.random.default_rng(0)
    images = [Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)) for width, height in _PROBES]
    with mock.patch.object(Image.Image, "resize", autospec=True, side_effect=Image.Image.resize) as resize:
        expected = [process(image) for image in images]
    for call in resize.call_args_list[:1]:
        given = dict(zip(("self", "size", "resample"), call.args, strict=False)) | dict(call.kwargs)
        width, height = given["size"]
        for side, rounds in ((side, rounds) for side in (height, (height, width)) for rounds in (False, True)):
            steps = {"resize": side, "resample": given.get("resample", Image.Resampling.BICUBIC), "rounds_crop": rounds}
            settings = ImageFile(host="image", size=black.shape[1:], output=output, **steps)
            found = Preprocessing(settings, channels, scale, bias)
            if all(_agree(found(image), values) for image, values in zip(images, expected, strict=True)):
                return found
    raise KilnError(
        "preprocessor_config.json: the processor does more than resize, crop the centre and normalise, or its images "
        "differ in size. Set a fixed `size` or `crop_size` there, or write a task of your own."
    )


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).max() <= 1e-5 * np.abs(theirs).max())
