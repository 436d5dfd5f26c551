"""Reads images, and loads the model's own processor for them."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from edgekiln.errors import KilnError, first_line

MAX_PIXELS = 64_000_000

Picture = str | PathLike[str] | Image.Image


def read_image(image: Picture) -> Image.Image:
    """A file is turned upright and loses its alpha, as in transformers. Unlike there, no name is ever a URL."""
    if isinstance(image, Image.Image):
        return _within_limit(image, "The image")
    try:
        with Image.open(image) as opened:
            return ImageOps.exif_transpose(_within_limit(opened, str(image))).convert("RGB")
    except Image.DecompressionBombError as error:
        raise _too_large(str(image)) from error
    except (OSError, SyntaxError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error).partition(" '")[0]
        raise KilnError(f"{image}: cannot be read as an image ({cause}). Use PNG or JPEG.") from error


def read_processor(folder: Path, settings: Mapping[str, Any] | None = None) -> Any:
    from edgekiln.compat.transformers import image_text_processor

    try:
        processor = image_text_processor(folder, settings or {})
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise KilnError(
            f"{folder}: has no usable processor ({first_line(error)}). Save one into `source`, and check "
            "`choice.processor`."
        ) from error
    if not processor.chat_template:
        raise KilnError(f"{folder}: its processor has no chat template. Save chat_template.jinja into `source`.")
    return processor


def _within_limit(image: Image.Image, name: str) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)
    return image


def _too_large(name: str) -> KilnError:
    return KilnError(f"{name}: has over {MAX_PIXELS // 10**6} million pixels. Scale it down.")
