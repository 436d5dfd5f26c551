"""Measures whether a search with the artifact finds what the model finds. Near ties may go either way."""

from collections.abc import Sequence

import numpy as np

Ranked = tuple[str, float, float]  # The query, and a document's score by the artifact and by the model.

_NEIGHBORS = 5
_TIE = 0.01  # Of the range of the model's scores.


def neighbor_agreement(embeddings: Sequence[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    """Each sample is looked up among the others by cosine. It takes three for there to be a choice."""
    if (count := len(embeddings)) < 3:
        return {}
    ours, theirs = (_cosines(np.stack(side).astype(np.float64)) for side in zip(*embeddings, strict=True))
    k = min(_NEIGHBORS, (count - 1) // 2)
    found = np.take_along_axis(theirs, np.argsort(-ours, axis=1, kind="stable")[:, :k], 1)
    least = np.sort(theirs, axis=1)[:, [-k]] - _TIE * np.ptp(theirs)
    return {"neighbor_agreement": float((found >= least).mean())}


def ranking_agreement(documents: Sequence[Ranked]) -> dict[str, float]:
    """Over every two documents of one query or, where no query has two, of any."""
    if not documents:
        return {}
    queries, ours, theirs = map(np.array, zip(*documents, strict=True))
    ordered = theirs[:, None] - theirs > _TIE * np.ptp(theirs)
    if (together := ordered & (queries[:, None] == queries)).any():
        ordered = together
    return {"ranking_agreement": float((ours[:, None] > ours)[ordered].mean())} if ordered.any() else {}


def _cosines(rows: np.ndarray) -> np.ndarray:
    """Of each row with each other one."""
    unit = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)
    return (unit @ unit.T)[~np.eye(len(rows), dtype=bool)].reshape(len(rows), -1)
