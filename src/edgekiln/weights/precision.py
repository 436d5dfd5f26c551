"""Narrows weights to fp16 without letting one become infinite."""

from collections.abc import Callable

import numpy as np

from edgekiln.errors import KilnError

DTYPES: dict[str, np.dtype] = {"fp16": np.dtype(np.float16), "fp32": np.dtype(np.float32)}


def narrowed(values: np.ndarray, precision: str, name: Callable[[], str]) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return values.astype(DTYPES[precision], copy=False)
    except FloatingPointError as error:
        raise KilnError(
            f"{name()} reaches {np.abs(values).max():g}, and {precision} ends at {np.finfo(DTYPES[precision]).max:g}. "
            "Use the fp32 recipe, or rescale that layer."
        ) from error
