"""Scores a model's answers against the samples' labels, with the metric that each field uses."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Graded:
    figures: dict[str, float]  # `score`, where higher is better, and any that go with it.
    merits: list[float]  # What each sample adds to the score, in any unit. Two versions are compared by these.


@dataclass(frozen=True)
class Scorer:
    name: str  # What the field calls `score`.
    grade: Callable[[Sequence[Any], Sequence[Any]], Graded]  # It takes the answers, and then the right ones.
    companions: tuple[str, ...] = ()


def _accuracy(answers: Sequence[str], truths: Sequence[str | list[str]]) -> Graded:
    """A truth that is a list has the labels of which any is right."""
    from sklearn.metrics import accuracy_score, f1_score

    def closest(answer: str, truth: str | list[str]) -> str:
        return truth if isinstance(truth, str) else answer if answer in truth else truth[0]

    right = list(map(closest, answers, truths))
    macro_f1 = f1_score(right, answers, average="macro", zero_division=0)
    merits = [float(answer == truth) for answer, truth in zip(answers, right, strict=True)]
    return Graded({"score": accuracy_score(right, answers), "macro_f1": macro_f1}, merits)


def _subset_accuracy(answers: Sequence[list[str]], truths: Sequence[list[str]]) -> Graded:
    from sklearn.metrics import f1_score

    labels = sorted({label for each in (*answers, *truths) for label in each})
    given, right = (np.array([[label in each for label in labels] for each in side]) for side in (answers, truths))
    merits = (given == right).all(1).astype(float)
    of_labels = [f1_score(truth, answer) for truth, answer in zip(right.T, given.T, strict=True)]
    return Graded({"score": merits.mean(), "macro_f1": float(np.mean(of_labels or [1]))}, merits.tolist())


def _rank_correlation(answers: Sequence[list[float]], truths: Sequence[list[float]]) -> Graded:
    """Spearman's is the mean product of the standardised ranks. Of several values, the mean counts."""
    from scipy.stats import rankdata

    def standardised(values: Sequence[list[float]]) -> np.ndarray:
        ranks = rankdata(np.nan_to_num(np.array(values, float)), axis=0)
        return (ranks - ranks.mean(0)) / np.maximum(ranks.std(0), 1e-9)  # One value throughout correlates with nothing.

    merits = (standardised(answers) * standardised(truths)).mean(1)
    return Graded({"score": merits.mean()}, merits.tolist())


def _entity_f1(answers: Sequence[list[str]], truths: Sequence[list[str]]) -> Graded:
    """Each is a tag for each word, such as B-PER. A sample's merit is less by each entity that is missed or wrong."""
    from seqeval.metrics import f1_score
    from seqeval.metrics.sequence_labeling import get_entities

    given, right = ([list(map(_with_prefix, tags)) for tags in side] for side in (answers, truths))
    wrong = [set(get_entities(ours)) ^ set(get_entities(theirs)) for ours, theirs in zip(given, right, strict=True)]
    return Graded({"score": f1_score(right, given, zero_division=0)}, [-float(len(each)) for each in wrong])


def _with_prefix(tag: str) -> str:
    """seqeval knows neither bare types, nor BILOU's names for a last and a single word."""
    if re.match("[BIESLU]-", tag):
        return {"L": "E", "U": "S"}.get(tag[0], tag[0]) + tag[1:]
    return tag if tag in ("O", "B", "I") else f"I-{tag}"


def _word_accuracy(answers: Sequence[list[str]], truths: Sequence[list[str]]) -> Graded:
    merits = [float(np.equal(ours, theirs).sum()) for ours, theirs in zip(answers, truths, strict=True)]
    return Graded({"score": sum(merits) / sum(map(len, truths))}, merits)


def _exact_match(answers: Sequence[str], truths: Sequence[list[str]]) -> Graded:
    """Follows SQuAD: case, punctuation and English articles do not count, and the best of several truths does."""

    def words(text: str) -> list[str]:
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return [word for word in bare.split() if word not in ("a", "an", "the")]

    def f1(ours: list[str], theirs: list[str]) -> float:
        shared = (Counter(ours) & Counter(theirs)).total()
        return 2 * shared / (len(ours) + len(theirs)) if ours or theirs else 1.0

    pairs = [(words(answer), list(map(words, right))) for answer, right in zip(answers, truths, strict=True)]
    merits = [float(ours in right) for ours, right in pairs]
    best = [max(f1(ours, theirs) for theirs in right) for ours, right in pairs]
    return Graded({"score": float(np.mean(merits)), "answer_f1": float(np.mean(best))}, merits)


ACCURACY = Scorer("accuracy", _accuracy, ("macro_f1",))
SUBSET_ACCURACY = Scorer("accuracy of whole label sets", _subset_accuracy, ("macro_f1",))
RANK_CORRELATION = Scorer("rank correlation", _rank_correlation)
ENTITY_F1 = Scorer("entity F1", _entity_f1)
WORD_ACCURACY = Scorer("accuracy by word", _word_accuracy)
EXACT_MATCH = Scorer("exact match", _exact_match, ("answer_f1",))
