"""Runs a text encoder: tokenizes, picks a bucket, pads, looks tokens up, and reads the head's output."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from tokenizers import Tokenizer

from edgekiln.errors import KilnError
from edgekiln.host.base import Host
from edgekiln.host.files import EMBEDDINGS, HOST_FILE, TOKENIZER, AnyHostFile, Scoring
from edgekiln.host.functions import PADDING, TruncatedInput
from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import DYNAMIC, Arrays, Runner
from edgekiln.host.tasks.text_encoder.entities import entities_in, without_overlaps
from edgekiln.host.text.steps import token_steps
from edgekiln.host.text.tokenizing import TOKEN_INPUTS, check_characters, open_tokenizer
from edgekiln.host.vectors import Input, Observed, tied_labels

TokenInputs = Mapping[str, Sequence[int]]  # For one text, its further inputs with a number for each token.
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
    # For clients whose tokenizer frames no text: the special tokens around one text, and around two. Each piece is an
    # id and a type, and the ids -1 and -2 stand for the first and the second text's tokens.
    frames: list[list[tuple[int, int]]] = []
    unknown_id: int | None = None  # Such a token always starts a word of an entity.
    marks_pieces: bool = False  # For clients: the tokenizer marks the pieces within a word, as WordPiece does with ##.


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

    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        settings = HostFile.load(folder / HOST_FILE)
        return [*token_steps(settings, graph, cuts=graph.truncate), *cls._reading(settings)]

    @classmethod
    def client_calls(cls, folder: Path) -> dict[str, str]:
        settings = HostFile.load(folder / HOST_FILE)
        if settings.pairs and not settings.per_token and len(settings.labels or ()) == 1:
            return {"kotlin": "score(query, documents)", "swift": "score(query, documents)"}
        method = "entities" if settings.per_token and settings.labels else "labels"
        return dict.fromkeys(("kotlin", "swift"), f"{method if settings.output == 'logits' else 'encode'}(text)")

    @staticmethod
    def _reading(settings: HostFile) -> list[str]:
        steps = ["Drop the output's rows for padding."] if settings.per_token else []
        if settings.output == "logits":
            names = "`labels` in `host.json`" if settings.labels else "the tokenizer's vocabulary"
            row = "each token's row" if settings.per_token else "the output"
            steps.append(f"The label is the one at the largest value of {row}, in the order of {names}.")
        if settings.scoring in ("softmax", "sigmoid"):
            steps.append(f"The labels' scores are the {settings.scoring} of those values.")
        if settings.per_token and settings.labels:
            steps.append(
                "A word has its first token's label. An entity is a B- word with the I- words of its type behind it."
            )
        if settings.pairs and len(settings.labels or ()) == 1:
            steps.append(f"A document's score is the {(settings.activation or 'bare value').lower()} of the output.")
        return steps

    @property
    def label_names(self) -> list[str]:
        return self.settings.labels or []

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
        tokens, scoring = self.tokenize(text, pair), self.settings.scoring
        logits = self._encode(tokens)

        def label(row: np.ndarray, index: int) -> dict[str, Any]:
            return {"label": self._name_of(index)} | ({"score": float(self.scores_of(row)[index])} if scoring else {})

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

    def entities(self, text: str) -> list[dict[str, Any]]:
        """Gives a tagger's spans, each with `label`, `score`, `text`, `start` and `end`.

        They are those of transformers' pipeline with `aggregation_strategy="first"`. A text of any length is read in
        windows, as that pipeline reads it with a `stride`.
        """
        if not self.is_tagger:
            raise KilnError("entities() needs a release with `head: token-classification`.")
        windows = self.windows(text)
        return self.read_entities(text, windows, [self._encode(window) for window in windows if len(window)])

    def windows(self, text: str, limit: int | None = None) -> list[Any]:
        """Splits a text's tokens into windows that overlap, each with its special tokens."""
        check_characters(text)
        size, tokens = limit or self.limit, self.tokenizer.encode(text, add_special_tokens=False)
        room = size - self.tokenizer.num_special_tokens_to_add(False)
        if len(tokens) <= room:
            return [self.tokenizer.encode(text)]
        sliding = self._open_tokenizer(self._folder)
        sliding.enable_truncation(size, stride=overlap(size), direction=self.settings.truncation_side)
        first = sliding.encode(text)
        return [first, *first.overflowing]

    def read_entities(self, text: str, windows: Sequence[Any], logits: Sequence[np.ndarray]) -> list[dict[str, Any]]:
        read = zip(windows, map(_softmax, logits), strict=False)
        found = [
            each for window, scores in read for each in entities_in(text, window, scores, self.settings, self.tokenizer)
        ]
        return without_overlaps(found) if windows[1:] else found

    @property
    def is_tagger(self) -> bool:
        return bool(self.settings.per_token and self.settings.labels)

    def scores_of(self, logits: np.ndarray) -> np.ndarray:
        """Gives a classifier's score for each label."""
        return _SCORINGS[self.settings.scoring or "none"](logits)

    def answer(self, text: str, pair: str | None = None) -> Any:
        """Gives what `edgekiln run` prints."""
        if pair and not self.settings.per_token and len(self.settings.labels or ()) == 1:
            return {"score": self.score(text, [pair]).item()}
        if self.is_tagger and not pair:
            fits = len(self.windows(text)) == 1
            return {"entities": self.entities(text)} | ({"labels": self.labels(text)} if fits else {})
        if self.settings.output == "logits":
            logits, labels = self.read_labels(text, pair)
            if self.settings.per_token or self.settings.scoring not in ("softmax", "sigmoid"):
                return {"labels": labels}
            shares = zip(self.settings.labels or (), self.scores_of(logits).tolist(), strict=True)
            return {"labels": labels, "probabilities": dict(shares)}
        output = self.encode(text, pair)
        return {"shape": list(output.shape), self.settings.output: output.tolist()}

    def observe(self, given: Input, folder: Path) -> Observed:
        tokens = self.tokenize(given.text, given.pair)
        if self.settings.output != "logits":
            return Observed({"output": self._encode(tokens)}, ids=tokens.ids, type_ids=self._types(tokens))
        logits, labels = self.read_labels(given.text, given.pair)
        if self.settings.per_token:
            rows, scores = logits[np.equal(tokens.special_tokens_mask, 0)], {}
        else:
            rows, labels = logits[None], labels[:1]
            scores = {"scores": self.scores_of(logits), "ranking": _ACTIVATIONS[self.settings.activation](logits)}
        has_entities = self.is_tagger and not given.pair and len(self.windows(given.text)) == 1
        return Observed(
            {"output": logits},
            scores,
            ids=tokens.ids,
            type_ids=self._types(tokens),
            spans=[(each["start"], each["end"]) for each in labels if "start" in each],
            answer=[each["label"] or "" for each in labels],
            ties=partial(tied_labels, rows, self._name_of),
            entities=[each["label"] for each in self.entities(given.text)] if has_entities else [],
        )

    def _types(self, tokens: Any) -> list[int]:
        """Gives the token types, if the graph reads them."""
        return tokens.type_ids if TYPES in next(iter(self.runner.functions.values())).inputs else []

    def _name_of(self, index: int) -> str | None:
        return self.settings.labels[index] if self.settings.labels else self.tokenizer.id_to_token(index)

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
        if len(tokens) <= self.limit:
            return tokens
        if not self.truncate:
            raise _too_long(len(tokens), self.limit)
        warnings.warn(f"{len(tokens)} tokens were cut to {self.limit}.", TruncatedInput, stacklevel=3)
        return self._cutting.encode(text, pair or None)

    def _open_tokenizer(self, folder: Path) -> Tokenizer:
        content = (folder / TOKENIZER).read_text("utf-8")
        return open_tokenizer(content, splits_special_tokens=self.settings.splits_special_tokens)

    @property
    def limit(self) -> int:
        """Gives the most tokens that an input may have."""
        return min(self.max_length, self.settings.max_tokens or sys.maxsize)

    @cached_property
    def _cutting(self) -> Tokenizer:
        tokenizer = self._open_tokenizer(self._folder)
        tokenizer.enable_truncation(self.limit, direction=self.settings.truncation_side)
        return tokenizer


def overlap(limit: int) -> int:
    """Gives the number of tokens that a window of a long text repeats from the one before."""
    return min(limit // 4, 128)


def _too_long(count: int, limit: int) -> KilnError:
    return KilnError(
        f"The input has {count} tokens, and this release takes 1 to {limit}. "
        "Split the text, add a bucket or raise `max_length`, or set `truncate: true` on the graph."
    )
