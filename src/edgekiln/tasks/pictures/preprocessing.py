"""Finds out what a library's image processor does by watching it work, so that no processor needs code of its own."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

from edgekiln.errors import KilnError
from edgekiln.host.files import ImageFile
from edgekiln.host.pixels import PLAIN_BILINEAR, pixels_of, resized_size

Processor = Callable[[Image.Image], np.ndarray]  # Gives [1, channels, height, width].

_PROBES = ((640, 400), (333, 517), (301, 300), (97, 61), (613, 389), (419, 733))  # Their margins are odd and even.
_STRIP = (1000, 100)  # So long that the limit on the longer side decides.
_COARSEST_STRIDE = 32  # A canvas is a multiple of it, so that each feature map lines up with the pixels.


@dataclass(frozen=True)
class Preprocessing:
    settings: ImageFile
    channels: list[int]  # For each of the model's, which of red, green and blue it is.
    scale: np.ndarray  # This and the next are [channels, 1, 1].
    bias: np.ndarray

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Leaves any canvas out."""
        height, width = resized_size(image, self.settings) if self.settings.longest else self.settings.size
        return pixels_of(image, self.settings)[:, self.channels, :height, :width] * self.scale + self.bias


def observe(process: Processor, *, crops: bool = True, has_canvas: bool = False) -> Preprocessing:
    """Refused unless the result gives the processor's own values on images of several shapes.

    The task says whether it can work with a picture whose sides are cut off, and with pictures of several sizes.
    """
    black, *primaries = (process(Image.new("RGB", (64, 64), name))[0] for name in ("black", "red", "lime", "blue"))
    if black.ndim != 3:
        raise KilnError(
            "preprocessor_config.json: the processor gives patches or tiles, and the host gives one whole picture. "
            "Use a version of the model with a fixed resolution, or write a task of your own."
        )
    gains = np.stack([(each - black)[:, 0, 0] / 255 for each in primaries], 1)
    channels = np.abs(gains).argmax(1).tolist()
    scale, bias = gains[range(len(gains)), channels][:, None, None], black[:, :1, :1]
    random = np.random.default_rng(0)
    images = [Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)) for width, height in _PROBES]
    with mock.patch.object(Image.Image, "resize", autospec=True, side_effect=Image.Image.resize) as resize:
        expected = [process(image) for image in images]
    if len({each.shape for each in expected}) > 1 and not has_canvas:
        raise KilnError(
            "preprocessor_config.json: the processor gives each picture a size of its own, and this model's answer "
            "would change with any padding to one size. Set a `size` with a `height` and a `width`, or a `crop_size`: "
            "in that file or, for a detector or a segmenter, under the model's `processor` in config.yaml."
        )
    longest = max(process(Image.new("RGB", _STRIP)).shape[2:]) if has_canvas else None
    for steps in _candidates(resize.call_args_list, black.shape[1:], longest, crops=crops):
        found = Preprocessing(ImageFile(host="image", output="", **steps), channels, scale, bias)
        if all(_agree(found(image), values, found) for image, values in zip(images, expected, strict=True)):
            return found
    raise KilnError(
        f"preprocessor_config.json: the processor does more than resize{', crop the centre' * crops} and normalise. "
        "Set a `size` with a `height` and a `width` there and no padding, or write a task of your own."
    )


def _candidates(
    resizes: Sequence[Any], size: Sequence[int], longest: int | None, *, crops: bool
) -> Iterator[dict[str, Any]]:
    """`resizes` are the processor's calls of Pillow, and `size` is what it makes of a square picture."""
    steps: dict[str, Any] = {"resize": size, "size": size, "resample": PLAIN_BILINEAR, "rounds_crop": False}
    if not resizes:
        yield steps
        return
    given = dict(zip(("self", "size", "resample"), resizes[0].args, strict=False)) | dict(resizes[0].kwargs)
    steps["resample"], (width, height) = given.get("resample", Image.Resampling.BICUBIC), given["size"]
    for side in (height, (height, width)) if crops else (size,):
        yield from (steps | {"resize": side, "rounds_crop": rounds} for rounds in (False, True))
    for limit in (longest, longest + 1) if longest else ():  # The strip's length is rounded down.
        canvas = math.ceil(limit / _COARSEST_STRIDE) * _COARSEST_STRIDE
        yield steps | {"resize": size[0], "longest": limit, "size": (canvas, canvas)}


def _agree(ours: np.ndarray, theirs: np.ndarray, steps: Preprocessing) -> bool:
    # torch finds a pixel's place in fp32, and on noise the last bit of that shows.
    tolerance = 2e-4 if steps.settings.resample == PLAIN_BILINEAR else 1e-5
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max())
