"""Picks what a report shows of a trial's input and outputs."""

import base64
import io
import math

import numpy as np
from PIL.Image import Image

from edgekiln.parity.measurement import Excerpt, stored
from edgekiln.parity.metrics.compare import Output
from edgekiln.parity.outcomes import shown_answer
from edgekiln.tasks.answers import Answer, result_of, values_of
from edgekiln.tasks.task import Trial

_VALUES, _CHARACTERS = 6, 400


def excerpt(trial: Trial, sample: str, error: float, actual: Output, expected: Output) -> Excerpt:
    """Shows answers as they are. Where there is only an array, it shows the numbers from the largest difference on."""
    ours, theirs = (values_of(each).ravel().astype(np.float32, copy=False) for each in (actual, expected))
    start = int(np.nan_to_num(np.abs(ours - theirs), nan=math.inf).argmax()) if ours.size == theirs.size > 0 else 0

    drawings = [each.drawn() for each in (expected, actual) if isinstance(each, Answer)]

    def shown(output: Output, flat: np.ndarray) -> str:
        if not isinstance(output, Answer) or result_of(output) is None:
            return " ".join(f"{value:.4g}" for value in flat[start : start + _VALUES])
        share = "" if output.probabilities is None else f" ({output.probabilities.max():.3f})"
        return shown_answer(result_of(output))[:_CHARACTERS] + share

    return Excerpt(
        name=trial.name,
        function=trial.function,
        rel_l2=stored(error),
        sample=sample[:_CHARACTERS],
        artifact=shown(actual, ours),
        model=shown(expected, theirs),
        truth=shown_answer(trial.truth)[:_CHARACTERS],
        drawings=[_in_base64(picture) for picture in drawings if picture],
    )


def _in_base64(picture: Image) -> str:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=70)
    return base64.b64encode(content.getvalue()).decode()
