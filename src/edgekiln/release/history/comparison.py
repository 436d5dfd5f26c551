"""Decides whether a new version may replace the shipped one. All here is pure: it reads no file and runs no model."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

from edgekiln.documents import Document
from edgekiln.parity.outcomes import Outcomes, shown_answer
from edgekiln.release.history.interface import changes
from edgekiln.release.history.version import Version

SIGNIFICANCE = 0.04  # At most this share of equally good versions is stopped.
_DRAWS = 9999
_SHOWN = 5


class Flip(BaseModel):
    """A sample that the two versions answer differently."""

    sample: str
    truth: Any
    before: Any
    now: Any
    gain: float | None  # In the sample's merit. It is None without a label.

    def line(self) -> str:
        right = "" if self.truth is None else f" (label: {shown_answer(self.truth)[:60]})"
        if self.before is None and self.gain is not None:  # A user's own score says nothing of the answer.
            return f"{self.sample!r}: its score moved by {self.gain:+.3g}"
        return f"{self.sample!r}: was {shown_answer(self.before)[:60]!r}, is {shown_answer(self.now)[:60]!r}{right}"


class ScoreChange(BaseModel):
    metric: str
    before: float
    now: float
    samples: int  # The labelled ones that both versions have answered.
    worse: int
    better: int
    p_value: float  # The chance of so large a fall between two equally good versions.

    @property
    def is_regression(self) -> bool:
        return self.now < self.before and self.p_value <= SIGNIFICANCE

    def line(self) -> str:
        counts = f"{self.worse} worse and {self.better} better of {self.samples} samples"
        if self.now >= self.before:
            return f"{self.metric} is {self.now:.3g}, and was {self.before:.3g} ({counts})"
        chance = "beyond chance" if self.is_regression else "within chance"
        return (
            f"{self.metric} fell from {self.before:.3g} to {self.now:.3g}, {chance} ({counts}; p = {self.p_value:.2g})"
        )


class Comparison(Document):
    candidate: Version
    against: str | None = None  # The id of the shipped version. A first release has none.
    breaks: list[str] = []  # What an app would notice in the interface, and what could not be compared.
    scores: dict[str, ScoreChange] = {}  # By graph.
    flips: list[Flip] = []  # Those that got worse come first.
    notes: list[str] = []

    @property
    def reasons(self) -> list[str]:
        """Says why the candidate should not ship. It is empty if it may."""
        return [*self.breaks, *(each.line() for each in self.scores.values() if each.is_regression)]

    def lines(self, flips: int = _SHOWN) -> list[str]:
        others = [each.line() for each in self.scores.values() if not each.is_regression]
        shown = [f"  {flip.line()}" for flip in self.flips[:flips]]
        rest = [f"  ... and {len(self.flips) - flips} more"] if shown and self.flips[flips:] else []
        return [*self.reasons, *others, *self.notes, *shown, *rest]


def compare(shipped: Version | None, candidate: Version) -> Comparison:
    """Samples are paired by their ids."""
    found = Comparison(candidate=candidate)
    if shipped is None:
        return found
    found.against = shipped.id
    if shipped.target != candidate.target:
        found.breaks.append(f"it is for {candidate.target}, and was for {shipped.target}")
    pairs = paired_graphs(shipped, candidate)
    found.breaks += [f"the graph {name} is gone" for name in shipped.interfaces if name not in pairs.values()]
    for name, old_name in pairs.items():
        start = f"{name}: " if len(pairs) > 1 else ""
        found.breaks += [start + each for each in changes(shipped.interfaces[old_name], candidate.interfaces[name])]
        before, now = shipped.outcomes.get(old_name, Outcomes()), candidate.outcomes.get(name, Outcomes())
        found.flips += _flips(before, now)
        if change := _score_change(before, now):
            found.scores[name] = change
        elif before.metric and not now.metric:
            found.notes.append(f"{start}no sample has a label any more, so the {before.metric} was not compared")
    found.flips.sort(key=lambda flip: flip.gain or 0)
    return found


def paired_graphs(shipped: Version, candidate: Version) -> dict[str, str]:
    """Maps the candidate's graphs to the shipped version's. A release's only graph may have been renamed."""
    if len(shipped.interfaces) == len(candidate.interfaces) == 1:
        return dict(zip(candidate.interfaces, shipped.interfaces, strict=True))
    return {name: name for name in candidate.interfaces if name in shipped.interfaces}


def chance_of_a_fall(gains: Sequence[float]) -> float:
    """Runs a one-sided paired permutation test. On right and wrong answers, that is McNemar's exact test."""
    from scipy import stats

    moved = np.array([gain for gain in gains if gain])
    if not len(moved):
        return 1.0
    if np.ptp(np.abs(moved)) == 0:
        return float(stats.binomtest(int((moved > 0).sum()), len(moved), alternative="less").pvalue)
    options = {"permutation_type": "samples", "alternative": "less", "n_resamples": _DRAWS, "batch": 500}
    return float(stats.permutation_test([moved], np.sum, rng=0, **options).pvalue)


def _score_change(before: Outcomes, now: Outcomes) -> ScoreChange | None:
    old, new = ({each.id: each.merit for each in side.samples if each.merit is not None} for side in (before, now))
    gains = [merit - old[key] for key, merit in new.items() if key in old]
    if not gains or before.score is None or now.score is None or before.metric != now.metric:
        return None
    return ScoreChange(
        metric=now.metric or "score",
        before=before.score,
        now=now.score,
        samples=len(gains),
        worse=sum(gain < 0 for gain in gains),
        better=sum(gain > 0 for gain in gains),
        p_value=float(f"{chance_of_a_fall(gains):.4g}"),
    )


def _flips(before: Outcomes, now: Outcomes) -> Iterator[Flip]:
    earlier = {each.id: each for each in before.samples}
    for new in now.samples:
        if (old := earlier.get(new.id)) is None:
            continue
        gain = None if old.merit is None or new.merit is None else new.merit - old.merit
        # Numbers differ on every sample, so theirs count only where the score has felt it.
        if gain if new.answer is None or _has_numbers(new.answer) else old.answer != new.answer:
            yield Flip(sample=new.sample, truth=new.truth, before=old.answer, now=new.answer, gain=gain)


def _has_numbers(answer: Any) -> bool:
    return any(map(_has_numbers, answer)) if isinstance(answer, list) else isinstance(answer, float)
