"""Replaces the infinite values of additive masks with finite ones that fit fp16."""

from typing import Any

import numpy as np

MASKED = -1e4  # Two of these still fit fp16, and exp() of one is 0.
_FP16_MIN = -65504.0


def finite(value: Any, limit: float = _FP16_MIN) -> Any:
    """-inf and finfo.min are how models write "masked"; in fp16 they give NaN. Takes a float or an array."""
    if isinstance(value, float):
        return MASKED if value <= limit else value
    return np.where(value <= limit, MASKED, value).astype(value.dtype) if value.dtype.kind == "f" else value
