"""Compares what the artifact and the model give for one trial."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from edgekiln.parity.metrics.distance import EXACT, Distance, Labels, distance, labels_of
from edgekiln.parity.metrics.divergence import Divergence, divergence
from edgekiln.parity.metrics.ranking import Ranked
from edgekiln.parity.metrics.yardstick import Yardstick
from edgekiln.tasks.answers import Answer, Tally, Texts, arrays_of, result_of

Output = np.ndarray | Answer

_LOOKED_AT = 6  # So many samples show what a large output is like. A small one is read from all.
_SMALL_BYTES = 2**14
_TIE, _TIE_IN_FP32 = 0.01, 1e-4  # Of the spread of the scores.


@dataclass(frozen=True)
class Comparison:
    """With several float outputs, each figure of `distance` is the worst output's."""

    distance: Distance
    labels: Labels = field(default_factory=Labels)
    is_blank: bool = False  # The model gives nothing but zeros, or no value at all.
    integers: int = 0  # The number of entries in its integer and boolean outputs.
    # The artifact's values that differ, by their place, which is counted through all those outputs.
    wrong_integers: Mapping[int, int] = field(default_factory=dict)
    texts: Texts | None = None
    is_tie: bool = False  # The choice differs, but only where the model itself scores both alike.
    probability_diff: float | None = None  # The largest.
    scores: tuple[float, float] | None = None  # The artifact's and the model's.
    results: tuple[Any, Any] = (None, None)  # Likewise.
    embeddings: tuple[np.ndarray, np.ndarray] | None = None  # Likewise.
    ranked: Ranked | None = None
    divergence: Divergence | None = None
    runtime_kl_ratio: float | None = None  # See `RoundedModel`.
    tally: Tally | None = None

    @property
    def rel_l2(self) -> float:
        return self.distance.rel_l2

    @property
    def wrong_share(self) -> float:
        return len(self.wrong_integers) / max(self.integers, 1)

    @property
    def badness(self) -> float:
        """This is the one figure by which a stage is picked to look into."""
        return math.inf if math.isnan(self.rel_l2) else max(self.rel_l2, self.wrong_share)


@dataclass(frozen=True)
class Comparer:
    """It is called with the artifact's output and the model's, and holds what all of a model's trials share."""

    yardsticks: Sequence[Yardstick] = ()  # One for each output.
    gives_labels: bool = False  # Whether the first output's last axis scores labels.
    recipe: str = "fp32"

    @classmethod
    def of(
        cls, answer_to: Callable[[int], Output], is_edge: Sequence[bool], gives_labels: bool, recipe: str
    ) -> "Comparer":
        """`answer_to` gives the model's output for the trial of that index."""
        looked_at = []
        for wanted, most in ((False, _LOOKED_AT), (True, _LOOKED_AT // 2)):
            indices = [index for index, edge in enumerate(is_edge) if edge == wanted]
            looked_at += indices[:: math.ceil(len(indices) / most) or 1]
        arrays = {index: _measured_by_variation(answer_to(index)) for index in sorted(looked_at)}
        if all(array.nbytes <= _SMALL_BYTES for own in arrays.values() for array in own):
            rest = (index for index, edge in enumerate(is_edge) if not edge and index not in arrays)
            arrays |= {index: _measured_by_variation(answer_to(index)) for index in rest}
        yardsticks = []
        for output in range(max(map(len, arrays.values()), default=0)):
            having = {index: own[output] for index, own in arrays.items() if output < len(own)}
            samples, edges = ([x for i, x in having.items() if is_edge[i] == wanted] for wanted in (False, True))
            yardsticks.append(Yardstick.of(samples, edges))
        return cls(yardsticks, gives_labels, recipe)

    def __call__(self, actual: Output, expected: Output, truth: Any = None) -> Comparison:
        if isinstance(actual, Answer) and isinstance(expected, Answer) and (pairing := actual.paired_with(expected)):
            found = self._of_rows(pairing.actual, pairing.expected, truth)
            distance = Distance.undefined(pairing.misreading) if pairing.misreading else found.distance
            return replace(found, distance=distance, tally=pairing.tally)
        return self._of_rows(actual, expected, truth)

    def _of_rows(self, actual: Output, expected: Output, truth: Any) -> Comparison:
        found = self._of_arrays(actual, expected)
        if isinstance(actual, Answer) and isinstance(expected, Answer):
            return self._with_answers(found, actual, expected, truth)
        return found

    @property
    def _tie(self) -> float:
        return _TIE_IN_FP32 if self.recipe == "fp32" else _TIE

    def _of_arrays(self, actual: Output, expected: Output) -> Comparison:
        is_whole = isinstance(actual, Answer) and isinstance(expected, Answer)
        pairs = list(zip(arrays_of(actual), arrays_of(expected), strict=is_whole))
        yardsticks = [*self.yardsticks, *[Yardstick()] * len(pairs)]
        has_choice = self.gives_labels or (isinstance(expected, Answer) and expected.probabilities is not None)
        distances, integers, wrong = [EXACT], 0, dict[int, int]()
        for index, (ours, theirs) in enumerate(pairs):
            if theirs.dtype.kind != "f" and ours.shape == theirs.shape:
                wrong |= {integers + int(at): ours.flat[at].item() for at in np.flatnonzero(ours != theirs)}
                integers += theirs.size
            else:
                are_scores = not index and has_choice and theirs.shape[-1:] > (1,)
                distances.append(distance(ours, theirs, yardsticks[index], are_scores=are_scores))
        labels = labels_of(*pairs[0], self._tie, yardsticks[0]) if self.gives_labels else Labels()
        return Comparison(
            _worst(distances),
            labels,
            is_blank=not any(theirs.any() for _, theirs in pairs),
            integers=integers,
            wrong_integers=wrong,
            is_tie=bool(labels.tied) and not labels.wrong,
        )

    def _with_answers(self, found: Comparison, actual: Answer, expected: Answer, truth: Any) -> Comparison:
        found = replace(found, results=(result_of(actual), result_of(expected)))
        if actual.text is not None and expected.text is not None:
            truth = truth if isinstance(truth, str) else None
            texts = Texts(artifact=actual.text, model=expected.text, truth=truth, sherpa=actual.by_sherpa)
            found = replace(found, texts=texts)
        if misreading := _misreading(actual, expected):
            found = replace(found, distance=Distance.undefined(misreading))
        if actual.predictions and expected.predictions:
            found = replace(found, divergence=divergence(actual.predictions, expected.predictions))
        if expected.is_embedding and actual.values.shape == expected.values.shape:
            found = replace(found, embeddings=(actual.values, expected.values))
        if expected.query is not None and actual.values.size == 1:
            found = replace(found, ranked=(expected.query, actual.values.item(), expected.values.item()))
        if actual.probabilities is not None and expected.probabilities is not None:
            found = self._with_probabilities(found, actual.probabilities, expected.probabilities)
        if actual.score is not None and expected.score is not None:
            found = replace(found, scores=(float(actual.score), float(expected.score)))
        return found

    def _with_probabilities(self, found: Comparison, ours: np.ndarray, theirs: np.ndarray) -> Comparison:
        """The options lie along the first axis."""
        if ours.shape != theirs.shape:
            return replace(found, probability_diff=math.nan)
        best, chosen = theirs.max(0), np.take_along_axis(theirs, ours.argmax(0, keepdims=True), 0)
        is_tie = (ours.argmax(0) != theirs.argmax(0)).any() and (chosen >= best * (1 - self._tie)).all()
        return replace(found, probability_diff=float(np.abs(ours - theirs).max()), is_tie=found.is_tie or bool(is_tie))


def _measured_by_variation(output: Output) -> list[np.ndarray]:
    return [] if isinstance(output, Answer) and output.has_own_scale else arrays_of(output)


def integers_of(output: Output) -> np.ndarray:
    """Lines up the entries of an output's integer and boolean arrays, as `wrong_integers` counts them."""
    return np.concatenate([np.zeros(0, int), *(x.ravel() for x in arrays_of(output) if x.dtype.kind != "f")])


def _misreading(actual: Answer, expected: Answer) -> str | None:
    """Where both choose the same labels, no rounding can explain another name or place for one."""
    if expected.reading is None or actual.values.shape != expected.values.shape:
        return None
    if (actual.values.argmax(-1) != expected.values.argmax(-1)).any():
        return None
    for ours, theirs in zip_longest(actual.reading or (), expected.reading):
        if ours != theirs:
            return f"{ours!r} where the model's own library reads the same scores as {theirs!r}"
    return None


def _worst(distances: Sequence[Distance]) -> Distance:
    if undefined := [each for each in distances if each.trouble]:
        return undefined[0]
    return Distance(
        max(each.rel_l2 for each in distances),
        min(each.cosine for each in distances),
        min(each.row_cosine for each in distances),
        max(each.calm_rel_l2 for each in distances),
    )
