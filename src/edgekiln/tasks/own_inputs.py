"""Holds inputs that are edgekiln's own: those of a release's golden calls and test vectors."""

import wave
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from edgekiln.host.vectors import Input

# In short pieces, so that each fits the smallest cache as a prompt.
PHRASES = (
    "The ferry|left at six,|and by noon|the fog had|lifted from|the harbour.|Two gulls|sat on a|red crate|while we|"
    "counted 48|boxes of|apples for|the market|in town."
).split("|")

AWKWARD_TEXTS = {
    "accents": "Café, cafe\u0301, ÅNGSTRÖM and Straße",
    "other scripts": "東京は晴れ。 안녕 مرحبا Привет",
    "emoji": "👩‍👩‍👧 🙂\ufe0f",
    "spaces": "  two  spaces,\ta tab and\na new line ",
    "punctuation": "don't re-read 3.14, $5 or a/b_c",
    "empty": "",
}


def picture(width: int = 320, height: int = 240) -> Image.Image:
    """Draws a disc before a gradient, with some grain."""
    rows, columns = np.indices((height, width)) / max(width, height)
    disc = np.hypot(rows - 0.35, columns - 0.45) < 0.2
    colours = np.where(disc[..., None], (220, 90, 40), np.stack([90 * rows, 160 * columns + 60, 230 - 150 * rows], -1))
    grain = np.random.default_rng(0).integers(0, 12, colours.shape)
    return Image.fromarray((colours + grain).astype(np.uint8))


def flat_picture(width: int = 320, height: int = 240) -> Image.Image:
    """Has few colours, which keeps a file of it small in an app."""
    return ImageOps.posterize(picture(width, height), 3)


def saved_pictures(folder: Path) -> dict[str, Input]:
    """Saves the pictures of the test vectors."""
    wide, tall = flat_picture(401, 263), flat_picture(45, 77)
    tall.putalpha(Image.linear_gradient("L").resize(tall.size).point(lambda value: 255 * (value > 40)))
    pictures = {"wide": wide, "small and transparent": tall, "grey": wide.resize((97, 96), 0).convert("L")}
    inputs = {name: Input(file=f"{name.split()[0]}.png") for name in pictures}
    for name, image in pictures.items():
        image.save(folder / str(inputs[name].file))
    return inputs


def sound(samples: int, rate: int) -> np.ndarray:
    """Makes a hum that swells like syllables and glides in pitch, over faint noise."""
    time = np.arange(samples) / rate
    phase = 2 * np.pi * (140 * time + 8 * np.sin(2 * np.pi * 0.7 * time))
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12)) * np.sin(2 * np.pi * 2 * time) ** 2
    return (0.2 * voice + np.random.default_rng(0).normal(0, 0.003, samples)).astype(np.float32)


def save_sound(path: Path, seconds: float, rate: int) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((sound(int(seconds * rate), rate) * 32767).astype("<i2").tobytes())
