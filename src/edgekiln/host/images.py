"""Reads images, and loads the model's own processor for them."""

from os import PathLike

import numpy as np
from PIL import Image, ImageOps

from edgekiln.errors import KilnError, first_line

MAX_PIXELS = 64_000_000

Picture = str | PathLike[str] | Image.Image


def read_image(image: Picture) -> Image.Image:
    """Gives the picture that a viewer shows: a file is turned upright. Unlike in transformers, no name is a URL."""
    if isinstance(image, Image.Image):
        return _as_shown(_within_limit(image, "The image"), "The image")
    try:
        with Image.open(image) as opened:
            return _as_shown(ImageOps.exif_transpose(_within_limit(opened, str(image))), str(image))
    except Image.DecompressionBombError as error:
        raise _too_large(str(image)) from error
    except (OSError, SyntaxError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error).partition(" '")[0]
        raise KilnError(f"{image}: cannot be read as an image ({cause}). Use PNG or JPEG.") from error


def is_plain(image: Image.Image) -> bool:
    """Says whether Pillow's conversion to RGB, on which transformers and timm rely, gives what a viewer shows."""
    return not (image.mode.startswith(("I", "F")) or image.has_transparency_data)


def _as_shown(image: Image.Image, name: str) -> Image.Image:
    """Pillow alone would clip 16-bit values at 255, and show the colour that lies under transparent pixels."""
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8)).convert("RGB")
    if image.mode in ("I", "F"):
        raise KilnError(f"{name}: has 32-bit values, which do not say what is white. Save it with 8 or 16 bits.")
    if is_plain(image):
        return image.convert("RGB")
    layered = image.convert("RGBA")
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layered).convert("RGB")
    if np.asarray(shown).min() == 255 and np.ptp(np.asarray(layered.getchannel("A"))):
        raise KilnError(f"{name}: is white on a transparent ground, and so blank on a white one. Give it a ground.")
    return shown


def _within_limit(image: Image.Image, name: str) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)
    return image


def _too_large(name: str) -> KilnError:
    return KilnError(f"{name}: has over {MAX_PIXELS // 10**6} million pixels. Scale it down.")
