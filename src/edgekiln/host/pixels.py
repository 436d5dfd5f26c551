"""Turns a picture into an artifact's inputs: RGB values of 0 to 255, which the artifact normalises itself."""

import numpy as np
from PIL import Image

from edgekiln.errors import KilnError
from edgekiln.host.files import ImageFile
from edgekiln.host.images import MAX_PIXELS

IMAGE, EXTENT = "image", "extent"  # The second is the height and the width of the picture on its canvas.
PLAIN_BILINEAR = 6
_FILTERS = ("nearest", "Lanczos", "bilinear", "bicubic", "box", "Hamming")  # By Pillow's numbers.


def inputs_of(image: Image.Image, settings: ImageFile) -> dict[str, np.ndarray]:
    extent = np.array([resized_size(image, settings)], np.float32)
    return {IMAGE: pixels_of(image, settings)} | ({EXTENT: extent} if settings.longest else {})


def pixels_of(image: Image.Image, settings: ImageFile) -> np.ndarray:
    """Gives the prepared picture, float32 [1, 3, height, width]."""
    height, width = resized_size(image, settings)
    if not 0 < width * height <= MAX_PIXELS:
        raise KilnError(f"An image of {image.width} x {image.height} is too narrow to be resized. Crop it.")
    if settings.resample == PLAIN_BILINEAR:
        planes = np.asarray(image.convert("RGB")).transpose(2, 0, 1)
        return np.stack([stretched(plane, height, width) for plane in planes])[None]
    margins = (0, 0) if settings.longest else (height - settings.size[0], width - settings.size[1])
    top, left = (round(margin / 2) if settings.rounds_crop else margin // 2 for margin in margins)
    resized = image.convert("RGB").resize((width, height), settings.resample)
    cut = resized.crop((left, top, left + settings.size[1], top + settings.size[0]))
    return np.ascontiguousarray(np.asarray(cut, np.float32).transpose(2, 0, 1)[None])


def resized_size(image: Image.Image, settings: ImageFile) -> tuple[int, int]:
    """Gives the height and the width."""
    if not isinstance(side := settings.resize, int):
        return side
    short, long, exact = min(image.size), max(image.size), float(side)
    if settings.longest and long / short * side > settings.longest:
        exact = settings.longest * short / long
    is_kept = settings.longest and short == round(exact)
    shorter, longer = (short, min(long, max(settings.size))) if is_kept else (round(exact), int(exact * long / short))
    return (longer, shorter) if image.width <= image.height else (shorter, longer)


def taps(size: int, resized: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives each new pixel's two neighbours on one axis, and the second's weight, as in torch's bilinear filter."""
    scale, half = np.float32(size) / np.float32(resized), np.float32(0.5)
    places = np.maximum(scale * (np.arange(resized, dtype=np.float32) + half) - half, 0)
    first = np.minimum(places.astype(int), size - 1)
    return first, np.minimum(first + 1, size - 1), (places - first).astype(np.float32)


def stretched(plane: np.ndarray, height: int, width: int) -> np.ndarray:
    (top, bottom, down), (left, right, across) = taps(plane.shape[0], height), taps(plane.shape[1], width)
    rows = plane[:, left] * (1 - across) + plane[:, right] * across
    return rows[top] * (1 - down[:, None]) + rows[bottom] * down[:, None]


def picture_steps(settings: ImageFile) -> list[str]:
    """Spells the preparation out for a release's README."""
    if not isinstance(settings.resize, int):
        size = f"a height of {settings.resize[0]} and a width of {settings.resize[1]}"
    elif settings.longest:
        size = f"a shorter side of {settings.resize}, or less so that the longer is {settings.longest}. Round the "
        size += "shorter side to the nearest, and the longer down"
    else:
        size = f"a shorter side of {settings.resize}, with the longer side rounded down"
    is_plain, canvas = settings.resample == PLAIN_BILINEAR, f"{settings.size[0]} high and {settings.size[1]} wide"
    how = "torch's bilinear, without antialiasing" if is_plain else f"Pillow 13's {_FILTERS[settings.resample]}"
    halved = "to the nearest even number" if settings.rounds_crop else "down"
    return [
        "Turn the picture upright by its EXIF data, and lay any transparent parts on white.",
        f"Resize it to {size}. The filter is {how}.",
        f"Lay it in the top left corner of a black canvas, {canvas}. `{EXTENT}` is its own height and width."
        if settings.longest
        else f"Cut out the centre, {canvas}. Half a pixel rounds {halved}.",
        f"`{IMAGE}` is the planes of red, green and blue, from 0 to 255. The artifact normalises them.",
    ]
