"""Draws boxes and masks on a picture, for `edgekiln run --save` and for the report's page."""

import colorsys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_NAMED = 8  # So many of a mask's labels, the largest first.


def with_boxes(image: Image.Image, boxes: Sequence[Mapping[str, Any]], scale: float = 1.0) -> Image.Image:
    """`scale` is the size of the image over that of the picture in which the boxes were found."""
    drawn = image.convert("RGB")
    pen = ImageDraw.Draw(drawn)
    for each in reversed(boxes):
        (left, right), (top, bottom) = (sorted(scale * x for x in each["box"][axis::2]) for axis in (0, 1))
        pen.rectangle((left, top, right, bottom), outline=_colour(each["label"]), width=max(max(image.size) // 300, 2))
        _tag(drawn, (max(left, 0), max(top, 0)), f"{each['label']} {each['score']:.2f}", _colour(each["label"]))
    return drawn


def with_mask(image: Image.Image, mask: np.ndarray, labels: Sequence[str]) -> Image.Image:
    colours = Image.fromarray(np.array(list(map(_colour, labels)), np.uint8)[mask])
    drawn = Image.blend(image.convert("RGB"), colours.resize(image.size, Image.Resampling.NEAREST), 0.55)
    areas, top = np.bincount(mask.ravel()), 0.0
    for index in np.argsort(-areas, kind="stable")[: min(np.count_nonzero(areas), _NAMED)]:
        top = _tag(drawn, (0, top), labels[index], _colour(labels[index]))
    return drawn


def _colour(label: str) -> tuple[int, ...]:
    """It follows from the name, so that two pictures can be compared."""
    hue = zlib.crc32(label.encode()) * 0.618034 % 1
    return tuple(round(255 * each) for each in colorsys.hsv_to_rgb(hue, 0.7, 1))


def _tag(image: Image.Image, place: tuple[float, float], text: str, colour: tuple[int, ...]) -> float:
    """Gives the place of its lower edge."""
    pen, size = ImageDraw.Draw(image), max(max(image.size) // 45, 11)
    font, (left, top) = ImageFont.load_default(size), place
    pen.rectangle((left, top, left + font.getlength(text) + 4, top + size + 3), colour)
    pen.text((left + 2, top), text, "black", font)
    return top + size + 4
