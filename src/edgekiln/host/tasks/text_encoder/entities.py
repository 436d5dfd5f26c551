"""Groups a tagger's tokens into entities, as transformers' pipeline does with `aggregation_strategy="first"`."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

import numpy as np
from tokenizers import Tokenizer

Entity = dict[str, Any]


def entities_in(text: str, tokens: Any, scores: np.ndarray, settings: Any, tokenizer: Tokenizer) -> list[Entity]:
    """Reads one window. A word has the label of its first token, and an entity the mean score of its words."""
    groups: list[list[Entity]] = []
    for word in _words(text, tokens, scores, settings, tokenizer):
        if groups and not word["label"].startswith("B-") and _type_of(word) == _type_of(groups[-1][-1]):
            groups[-1].append(word)
        else:
            groups.append([word])
    found = (
        {
            "label": words[0]["label"].split("-", 1)[-1],
            "score": fmean(word["score"] for word in words),
            "text": text[words[0]["start"] : words[-1]["end"]],
            "start": words[0]["start"],
            "end": words[-1]["end"],
        }
        for words in groups
    )
    return [each for each in found if each["label"] != "O"]


def without_overlaps(entities: Iterable[Entity]) -> list[Entity]:
    """Where two windows have found entities in one place, the longer is kept, and of equal ones the surer."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda each: each["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each["end"] - each["start"], each["score"]))
        else:
            kept.append(entity)
    return kept


def has_marked_pieces(tokenizer: Tokenizer) -> bool:
    return bool(getattr(tokenizer.model, "continuing_subword_prefix", None))


def _type_of(word: Entity) -> str:
    return word["label"][2:] if word["label"].startswith(("B-", "I-")) else word["label"]


def _words(text: str, tokens: Any, scores: np.ndarray, settings: Any, tokenizer: Tokenizer) -> list[Entity]:
    marks_pieces, words = has_marked_pieces(tokenizer), list[Entity]()
    labels, unknown = settings.labels, settings.unknown_id
    rows = zip(tokens.ids, tokens.offsets, tokens.special_tokens_mask, scores, strict=True)
    for token, (start, end), _, row in (each for each in rows if not each[2]):
        piece = tokenizer.id_to_token(token) or ""
        goes_on = len(piece) != end - start if marks_pieces else start > 0 and " " not in text[start - 1 : start + 1]
        if words and goes_on and token != unknown:
            words[-1]["end"] = end
        else:
            words.append({"label": labels[int(row.argmax())], "score": float(row.max()), "start": start, "end": end})
    return words
