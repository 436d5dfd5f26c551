"""Decides which axis of a user's output scores labels. Where the shapes allow two readings, the user must say."""

from collections.abc import Collection, Sequence

from edgekiln.errors import KilnError


def check_last_axis(owner: str, shape: Sequence[int], longer: Sequence[int], positions: Collection[int]) -> None:
    """Refuses an output whose last axis may be no labels. It has `shape` for one input, and `longer` for another.

    `positions` are the sizes of the inputs' inner axes. An axis of such a size, or one that varies, holds positions.
    """
    inner = [(size, other) for size, other in zip(shape[1:-1], longer[1:-1], strict=False) if max(size, other) > 1]
    is_last_fixed = shape[-1:] == longer[-1:]
    if is_last_fixed and len(inner) < 2 and all(size != other or size in positions for size, other in inner):
        return
    if len(shape) > 2:
        raise KilnError(
            f"{owner}: `gives_labels` is set, and its first output is {list(shape)}, so it is not clear which axis "
            "scores the labels. Set `label_axis`: 1 for channels first, or -1."
        )
