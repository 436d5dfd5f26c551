"""Runs a text encoder: tokenizes, picks a bucket, pads, looks tokens up, and reads the head's output."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from tokenizers import Tokenizer

from edgekiln.errors import KilnError, nearest
from edgekiln.host.base import Host
from edgekiln.host.files import EMBEDDINGS, HOST_FILE, TOKENIZER, AnyHostFile, Scoring
from edgekiln.host.functions import PADDING, TruncatedInput
from edgekiln.host.runner import DYNAMIC, Arrays, Runner
from edgekiln.host.text.tokenizing import TOKEN_INPUTS, check_characters, open_tokenizer

TokenInputs = Mapping[str, Sequence[int]]  # For one text, its further inputs with a number for each token.
LONGEST_ANSWER = 30  # In tokens.


TYPES, POOLED = "token_type_ids", "pooling_mask"  # Inputs with a number for each token, which some encoders have.
DYNAMIC_NAMES = {"hidden": "last_hidden_state"}  # As other tools name the outputs of an ONNX file.


class HostFile(AnyHostFile):
    output: str
    per_token: bool  # Whether the output has a row for each position.
    pad_id: int
    labels: list[str] | None
    truncation_side: Literal["left", "right"]
    max_tokens: int | None = None  # Of a text, in any bucket.
    pairs: bool = False
    activation: Literal["Sigmoid", "Tanh"] | None = None
    scoring: Scoring | None = None
    splits_special_tokens: bool = False
    # The model gives this token no position wherever it stands, which a bucket's graph does only behind the text.
    unplaced_id: int | None = None


class SentenceFile(HostFile):
    prompts: dict[str, str]
    default_prompt_name: str | None
    special_ids: list[int]  # One of these at a prompt's end is no part of it.


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


_ACTIVATIONS: dict[str | None, Any] = {None: np.asarray, "Sigmoid": _sigmoid, "Tanh": np.tanh}
_SCORINGS: dict[str, Any] = {"none": np.asarray, "sigmoid": _sigmoid, "softmax": _softmax}


class EncoderHost(Host):
    input_meanings = TOKEN_INPUTS | {
        TYPES: "the type ids from the tokenizer, which tell two texts apart",
        POOLED: "1 on the text's tokens, and 0 on the prompt's and on padding",
    }

    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        super().__init__(runner)
        self.truncate = truncate
        self.settings = HostFile.load(folder / HOST_FILE)
        self._folder, self.tokenizer = folder, self._open_tokenizer(folder)
        # An artifact of dynamic length has no buckets, and perhaps no limit.
        self._dynamic = runner.functions.get(DYNAMIC)
        self.buckets = sorted(int(name.removeprefix("L")) for name in runner.functions if name != DYNAMIC)
        self.max_length = (self._dynamic.max_length or sys.maxsize) if self._dynamic else self.buckets[-1]
        if self._dynamic:
            self.max_length = min([self.max_length, *self._dynamic.tried.values()])
        looks_up = "x" in next(iter(runner.functions.values())).inputs
        self._table = np.load(folder / EMBEDDINGS, mmap_mode="r") if looks_up else None

    def encode(self, text: str, pair: str | None = None) -> np.ndarray:
        """Gives float32 [tokens, width], or [width] if the head gives one row for the whole text."""
        return self._encode(self.tokenize(text, pair))

    def encode_batch(self, texts: Sequence[str], pairs: Sequence[str | None] | None = None) -> list[np.ndarray]:
        rows = [self.tokenize(*both) for both in zip(texts, pairs or [None] * len(texts), strict=True)]
        return self.encode_rows([row.ids for row in rows], [{TYPES: row.type_ids} for row in rows])

    def encode_ids(
        self,
        ids: Sequence[int],
        length: int | None = None,
        padding: Sequence[int] = (),
        token_inputs: TokenInputs | None = None,
    ) -> np.ndarray:
        """`length` picks a bucket other than the smallest that fits; `padding` is ids to pad with."""
        return self._run([ids], self._length_for(len(ids), length, len(padding)), padding, [token_inputs or {}])[0]

    def encode_rows(self, rows: Sequence[Sequence[int]], token_inputs: Sequence[TokenInputs] = ()) -> list[np.ndarray]:
        """Encodes several rows of ids, in one call if the artifact's batch is dynamic."""
        token_inputs = token_inputs or [{}] * len(rows)
        if rows and self._dynamic and self._dynamic.inputs["input_ids"].shape[0] < 0:
            return self._run(rows, max(self._length_for(len(ids), None, 0) for ids in rows), (), token_inputs)
        return [self.encode_ids(ids, token_inputs=own) for ids, own in zip(rows, token_inputs, strict=True)]

    def score(self, query: str, documents: Sequence[str]) -> np.ndarray:
        """Gives a reranker's score for each document, as CrossEncoder.predict gives it."""
        if self.settings.output != "logits" or self.settings.per_token or isinstance(documents, str):
            raise KilnError("score() needs a release with `head: sequence-classification`, and a list of documents.")
        logits = np.array(self.encode_batch([query] * len(documents), documents))
        scores = _ACTIVATIONS[self.settings.activation](logits)
        return scores[:, 0] if scores.shape[1:] == (1,) else scores

    def labels(self, text: str, pair: str | None = None) -> list[dict[str, Any]]:
        """Gives the best label for each token, with its place in its text, or the best for the whole text.

        A classifier's labels have the scores that transformers' pipeline gives. Where they do not exclude each other,
        as in regression, all are listed, the best first.
        """
        return self.read_labels(text, pair)[1]

    def read_labels(self, text: str, pair: str | None = None) -> tuple[np.ndarray, list[dict[str, Any]]]:
        """Gives the logits, and the labels that `labels` reads from them."""
        if self.settings.output != "logits":
            raise KilnError("This release has no head that gives labels. Use encode().")
        tokens, known, scoring = self.tokenize(text, pair), self.settings.labels, self.settings.scoring
        logits = self._encode(tokens)

        def label(row: np.ndarray, index: int) -> dict[str, Any]:
            name = known[index] if known else self.tokenizer.id_to_token(index)
            return {"label": name} | ({"score": float(self.scores_of(row)[index])} if scoring else {})

        if not self.settings.per_token:
            order = np.argsort(-logits, kind="stable").tolist()
            return logits, [label(logits, index) for index in order[: None if scoring in ("none", "sigmoid") else 1]]
        texts = [text, pair or ""]
        rows = zip(logits, tokens.offsets, tokens.sequence_ids, tokens.special_tokens_mask, strict=True)
        return logits, [
            label(row, int(row.argmax())) | {"text": texts[which or 0][a:b], "start": a, "end": b}
            for row, (a, b), which, special in rows
            if not special
        ]

    def scores_of(self, logits: np.ndarray) -> np.ndarray:
        """Gives a classifier's score for each label."""
        return _SCORINGS[self.settings.scoring or "none"](logits)

    def answer(self, text: str, pair: str | None = None) -> Any:
        """Gives what `edgekiln run` prints."""
        if pair and not self.settings.per_token and len(self.settings.labels or ()) == 1:
            return {"score": self.score(text, [pair]).item()}
        if self.settings.output == "logits":
            logits, labels = self.read_labels(text, pair)
            if self.settings.per_token or self.settings.scoring not in ("softmax", "sigmoid"):
                return {"labels": labels}
            shares = zip(self.settings.labels or (), self.scores_of(logits).tolist(), strict=True)
            return {"labels": labels, "probabilities": dict(shares)}
        output = self.encode(text, pair)
        return {"shape": list(output.shape), self.settings.output: output.tolist()}

    def _encode(self, tokens: Any) -> np.ndarray:
        return self.encode_ids(tokens.ids, token_inputs={TYPES: tokens.type_ids})

    def _length_for(self, count: int, wanted: int | None, padding: int) -> int:
        lengths = [min(wanted or count + padding, self.max_length)] if self._dynamic else self.buckets
        fitting = [length for length in lengths if length >= count and wanted in (None, length)]
        if not count or not fitting:
            raise _too_long(count, wanted or self.max_length)
        return fitting[0]

    def _run(
        self, rows: Sequence[Sequence[int]], length: int, padding: Sequence[int], token_inputs: Sequence[TokenInputs]
    ) -> list[np.ndarray]:
        name = DYNAMIC_NAMES.get(self.settings.output) if self._dynamic else None
        outputs = self._call(rows, length, padding, token_inputs)[name or self.settings.output].astype(np.float32)
        return [x[: len(ids)] if self.settings.per_token else x for x, ids in zip(outputs, rows, strict=True)]

    def _call(
        self,
        rows: Sequence[Sequence[int]],
        length: int,
        padding: Sequence[int],
        token_inputs: Sequence[TokenInputs] = ({},),
    ) -> Arrays:
        unplaced = self.settings.unplaced_id
        if unplaced is not None and not self._dynamic and any(unplaced in ids for ids in rows):
            token = self.tokenizer.id_to_token(unplaced)
            raise KilnError(f"The text holds {token}, which this model takes for padding. Take it out.")
        padded = np.array([[*ids, *padding, *[self.settings.pad_id] * length][:length] for ids in rows])
        real = np.arange(length) < np.array([[len(ids)] for ids in rows])
        if self._table is None:
            inputs = {"input_ids": padded, "attention_mask": real}
        else:
            inputs = {"x": self._table[padded], "kmask": np.where(real, 0, PADDING)[None, None]}
        for name, usual in ((TYPES, 0), (POOLED, 1)):
            inputs[name] = np.array([[*own.get(name, ()), *[usual] * length][:length] for own in token_inputs]) * real
        function = DYNAMIC if self._dynamic else f"L{length}"
        types = self.runner.functions[function].inputs
        return self.runner.run(function, {key: inputs[key].astype(kind.dtype) for key, kind in types.items()})

    def tokenize(self, text: str, pair: str | None = None) -> Any:
        if pair and not self.settings.pairs:
            raise KilnError("This release takes one text. Set `pairs: true` on its model, and build it again.")
        check_characters(text, pair)
        tokens = self.tokenizer.encode(text, pair or None)
        if len(tokens) <= self._limit:
            return tokens
        if not self.truncate:
            raise _too_long(len(tokens), self._limit)
        warnings.warn(f"{len(tokens)} tokens were cut to {self._limit}.", TruncatedInput, stacklevel=3)
        return self._cutting.encode(text, pair or None)

    def _open_tokenizer(self, folder: Path) -> Tokenizer:
        content = (folder / TOKENIZER).read_text("utf-8")
        return open_tokenizer(content, splits_special_tokens=self.settings.splits_special_tokens)

    @property
    def _limit(self) -> int:
        return min(self.max_length, self.settings.max_tokens or sys.maxsize)

    @cached_property
    def _cutting(self) -> Tokenizer:
        tokenizer = self._open_tokenizer(self._folder)
        tokenizer.enable_truncation(self._limit, direction=self.settings.truncation_side)
        return tokenizer


def _too_long(count: int, limit: int) -> KilnError:
    return KilnError(
        f"The input has {count} tokens, and this release takes 1 to {limit}. "
        "Split the text, add a bucket or raise `max_length`, or set `truncate: true` on the graph."
    )


class SentenceHost(EncoderHost):
    settings: SentenceFile

    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        super().__init__(folder, runner, truncate=truncate)
        self.settings = SentenceFile.load(folder / HOST_FILE)
        self.truncate |= self._limit == self.settings.max_tokens

    @classmethod
    def instructions(cls, folder: Path) -> list[str]:
        return ["Put the prompt from `host.json` in front of a text, if it names one, and cut it to `max_tokens`."]

    def encode(
        self, text: str, pair: str | None = None, *, prompt_name: str | None = None, prompt: str | None = None
    ) -> np.ndarray:
        """Gives the embedding, float32 [width].

        The prompt is one of the model's by name, or any text, or else the model's default.
        """
        if pair:
            raise KilnError(
                "A sentence embedding is of one text. Name a prompt with prompt_name=, and embed each alone."
            )
        return self.encode_batch([text], prompt_name=prompt_name, prompt=prompt)[0]

    def encode_batch(  # type: ignore[override]
        self, texts: Sequence[str], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> list[np.ndarray]:
        prompt = self._named(prompt_name or self.settings.default_prompt_name) if prompt is None else prompt
        rows = [self.tokenize(prompt + text) for text in texts]
        alone = self.tokenizer.encode(prompt).ids if prompt else []
        skipped = [0] * (len(alone) - any(token in self.settings.special_ids for token in alone[-1:]))
        token_inputs: list[TokenInputs] = [{TYPES: row.type_ids, POOLED: skipped} for row in rows]
        return self.encode_rows([row.ids for row in rows], token_inputs)

    def encode_query(self, text: str) -> np.ndarray:
        return self._behind_first(text, ["query"])

    def encode_document(self, text: str) -> np.ndarray:
        return self._behind_first(text, ["document", "passage", "corpus"])

    def answer(self, text: str, prompt_name: str | None = None) -> Any:
        """Gives what `edgekiln run` prints."""
        embedding = self.encode(text, prompt_name=prompt_name)
        return {"shape": list(embedding.shape), "embedding": embedding.tolist()}

    def _behind_first(self, text: str, names: Sequence[str]) -> np.ndarray:
        return self.encode(text, prompt_name=next((name for name in names if name in self.settings.prompts), None))

    def _named(self, name: str | None) -> str:
        if name and name not in self.settings.prompts:
            raise KilnError(f"The model has no prompt '{name}'. {nearest(name, self.settings.prompts)}")
        return self.settings.prompts[name] if name else ""


def overlap(limit: int) -> int:
    return min(limit // 4, 128)


class QuestionHost(EncoderHost):
    def answer(self, question: str, context: str | None = None) -> str:
        """Gives the part of the context that the model finds likeliest."""
        if not context or not context.strip():
            raise KilnError("A question needs the context that holds its answer. Give it as --pair.")
        return self.read(question, context)[0]

    def read(self, question: str, context: str) -> tuple[str, np.ndarray]:
        """Gives the answer, and the start and end logits of all windows' tokens."""
        windows = self._windows(question, context)
        logits = [self._encode(window) for window in windows]
        spans = [_best_span(*each) for each in zip(windows, logits, strict=True)]
        _, start, end = max(spans, key=lambda span: span[0])
        return context[start:end], np.concatenate(logits)

    def _windows(self, question: str, context: str) -> Sequence[Any]:
        check_characters(question, context)
        whole, limit = self.tokenizer.encode(question, context), self._limit
        if len(whole) <= limit:
            return [whole]
        if (taken := len(whole) - whole.sequence_ids.count(1)) + overlap(limit) >= limit:
            raise KilnError(f"The question takes {taken} of {limit} tokens, which leaves too few for the context.")
        sliding = self._open_tokenizer(self._folder)
        sliding.enable_truncation(limit, stride=overlap(limit), strategy="only_second")
        first = sliding.encode(question, context)
        return [first, *first.overflowing]


def _best_span(tokens: Any, logits: np.ndarray) -> tuple[float, int, int]:
    """Gives the best span's score, and its place in the context."""
    inside = np.flatnonzero([which == 1 for which in tokens.sequence_ids])
    if not len(inside):
        raise KilnError("The context gives no tokens. Give a text.")
    reach = inside - inside[:, None]
    scores = np.where((reach >= 0) & (reach < LONGEST_ANSWER), logits[inside, :1] + logits[inside, 1], -np.inf)
    first, last = np.unravel_index(scores.argmax(), scores.shape)
    return float(scores.max()), tokens.offsets[inside[first]][0], tokens.offsets[inside[last]][1]
