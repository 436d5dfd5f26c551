"""Stores calibrated vectors in JSON, and sums in an order that is the same on every CPU."""

import base64

import numpy as np


def packed(vector: np.ndarray) -> str:
    """Gives base64 of the upper half of each fp32. As JSON numbers, a ResNet's would take 70,000 lines."""
    return base64.b64encode(((vector.astype("<f4").view("<u4") + 0x8000) >> 16).astype("<u2").tobytes()).decode()


def unpacked(text: str) -> np.ndarray:
    """The empty text is a single 1."""
    halves = np.frombuffer(base64.b64decode(text), "<u2")
    return (halves.astype("<u4") << 16).view("<f4") if text else np.ones(1, np.float32)


def ordered_sum(values: np.ndarray) -> np.ndarray:
    """Sums over the last axis."""
    return values.cumsum(-1)[..., -1]
