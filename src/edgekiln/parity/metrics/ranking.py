"""Measures whether a search with the artifact finds what the model finds. Near ties may go either way."""

from collections.abc import Iterator, Sequence

import numpy as np

Ranked = tuple[str, float, float]  # The query, and a document's score by the artifact and by the model.

_NEIGHBORS = 5
_TIE = 0.01  # Of the range of the model's scores.
_BLOCK = 128  # So many samples are compared with all others at a time, so that memory grows linearly.


def neighbor_agreement(embeddings: Sequence[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    """Each sample is looked up among the others by cosine. It takes three for there to be a choice."""
    if (count := len(embeddings)) < 3:
        return {}
    ours, theirs = (np.stack(side).astype(np.float64) for side in zip(*embeddings, strict=True))
    k, shortfalls, ends = min(_NEIGHBORS, (count - 1) // 2), [], []
    for our_block, their_block in zip(_cosines(ours), _cosines(theirs), strict=True):
        found = np.take_along_axis(their_block, np.argsort(-our_block, axis=1, kind="stable")[:, :k], 1)
        shortfalls.append(np.partition(their_block, -k, axis=1)[:, [-k]] - found)
        ends += [their_block.min(), their_block.max()]
    return {"neighbor_agreement": float((np.concatenate(shortfalls) <= _TIE * np.ptp(ends)).mean())}


def ranking_agreement(documents: Sequence[Ranked]) -> dict[str, float]:
    """It counts every two documents of one query or, where no query has two, of any."""
    if not documents:
        return {}
    queries, ours, theirs = zip(*documents, strict=True)
    groups = np.unique(np.array(queries, object), return_inverse=True)[1]
    for own in (groups, np.zeros_like(groups)):
        pairs, kept = _pairs_in_order(own, np.array(ours), np.array(theirs))
        if pairs:
            return {"ranking_agreement": kept / pairs}
    return {}


def _pairs_in_order(groups: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> tuple[int, int]:
    """Counts the pairs within a group that the model puts in an order, and those that the artifact keeps in it."""
    pairs, kept, tie = 0, 0, _TIE * np.ptp(theirs)
    for start in range(0, len(groups), _BLOCK):
        block = np.s_[start : start + _BLOCK, None]
        ordered = (theirs[block] - theirs > tie) & (groups[block] == groups)
        pairs, kept = pairs + int(ordered.sum()), kept + int((ordered & (ours[block] > ours)).sum())
    return pairs, kept


def _cosines(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Gives each row's cosine with each other one, a block of rows at a time."""
    unit, places = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30), np.arange(len(rows))
    for start in range(0, len(rows), _BLOCK):
        own = places[start : start + _BLOCK]
        yield (unit[own] @ unit.T)[own[:, None] != places].reshape(len(own), -1)
