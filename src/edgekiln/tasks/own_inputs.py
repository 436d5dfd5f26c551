"""Holds inputs that are edgekiln's own: those of a release's golden calls, and the texts that test a tokenizer."""

import numpy as np
from PIL import Image

# In short pieces, so that each fits the smallest cache as a prompt.
PHRASES = (
    "The ferry|left at six,|and by noon|the fog had|lifted from|the harbour.|Two gulls|sat on a|red crate|while we|"
    "counted 48|boxes of|apples for|the market|in town."
).split("|")

AWKWARD_TEXTS = (
    "Café, cafe\u0301, ÅNGSTRÖM and Straße",
    "東京は晴れ。 안녕 مرحبا Привет",
    "👩‍👩‍👧 🙂\ufe0f",
    "  two  spaces,\ta tab and\na new line ",
    "don't re-read 3.14, $5 or a/b_c",
    "",
)


def picture(width: int = 320, height: int = 240) -> Image.Image:
    """Draws a disc before a gradient, with some grain."""
    rows, columns = np.indices((height, width)) / max(width, height)
    disc = np.hypot(rows - 0.35, columns - 0.45) < 0.2
    colours = np.where(disc[..., None], (220, 90, 40), np.stack([90 * rows, 160 * columns + 60, 230 - 150 * rows], -1))
    grain = np.random.default_rng(0).integers(0, 12, colours.shape)
    return Image.fromarray((colours + grain).astype(np.uint8))


def sound(samples: int, rate: int) -> np.ndarray:
    """Makes a hum that swells like syllables and glides in pitch, over faint noise."""
    time = np.arange(samples) / rate
    phase = 2 * np.pi * (140 * time + 8 * np.sin(2 * np.pi * 0.7 * time))
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12)) * np.sin(2 * np.pi * 2 * time) ** 2
    return (0.2 * voice + np.random.default_rng(0).normal(0, 0.003, samples)).astype(np.float32)
