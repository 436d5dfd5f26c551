"""Runs a text encoder: tokenizes, picks a bucket, pads, looks tokens up, and cuts the padding off the result."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from edgekiln.errors import KilnError
from edgekiln.host.files import DYNAMIC_NAMES, EMBEDDINGS, HOST_FILE, TOKENIZER, HostFile
from edgekiln.host.runner import DYNAMIC, Arrays, Runner

PADDING = -1e4


class TruncatedInput(UserWarning):
    """A text was cut to the largest bucket."""


class EncoderHost:
    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        self.runner, self.truncate = runner, truncate
        self.settings = HostFile.load(folder / HOST_FILE)
        self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        # An artifact of dynamic length has no buckets, and perhaps no limit.
        self._dynamic = runner.functions.get(DYNAMIC)
        self.buckets = sorted(int(name.removeprefix("L")) for name in runner.functions if name != DYNAMIC)
        self.max_length = (self._dynamic.max_length or sys.maxsize) if self._dynamic else self.buckets[-1]
        looks_up = "x" in next(iter(runner.functions.values())).inputs
        self._table = np.load(folder / EMBEDDINGS, mmap_mode="r") if looks_up else None

    @property
    def executed_by(self) -> str:
        return self.runner.executed_by

    def encode(self, text: str) -> np.ndarray:
        """Float32 [tokens, width]; [width] if the head gives one row for the whole text."""
        return self.encode_ids(self.tokenize(text).ids)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return self.encode_rows([self.tokenize(text).ids for text in texts])

    def encode_ids(self, ids: Sequence[int], length: int | None = None, padding: Sequence[int] = ()) -> np.ndarray:
        """`length` picks a bucket other than the smallest that fits; `padding` is ids to pad with."""
        return self._run([ids], self._length_for(len(ids), length, len(padding)), padding)[0]

    def encode_rows(self, rows: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """In one call, if the artifact's batch is dynamic."""
        if rows and self._dynamic and self._dynamic.inputs["input_ids"].shape[0] < 0:
            return self._run(rows, max(self._length_for(len(ids), None, 0) for ids in rows), ())
        return [self.encode_ids(ids) for ids in rows]

    def labels(self, text: str) -> list[dict[str, Any]]:
        """The best label for each token, with its place in the text, or one for the whole text."""
        if self.settings.output != "logits":
            raise KilnError("This release has no head that gives labels. Use encode().")
        tokens = self.tokenize(text)
        best = np.atleast_1d(self.encode_ids(tokens.ids).argmax(-1)).tolist()
        known = self.settings.labels
        names = [known[index] if known else self.tokenizer.id_to_token(index) for index in best]
        if not self.settings.per_token:
            return [{"label": names[0]}]
        rows = zip(names, tokens.offsets, tokens.special_tokens_mask, strict=True)
        return [{"label": n, "text": text[a:b], "start": a, "end": b} for n, (a, b), special in rows if not special]

    def answer(self, text: str) -> dict[str, Any]:
        """What `edgekiln run` prints."""
        if self.settings.output == "logits":
            return {"labels": self.labels(text)}
        output = self.encode(text)
        return {"shape": list(output.shape), self.settings.output: output.tolist()}

    def _length_for(self, count: int, wanted: int | None, padding: int) -> int:
        lengths = [min(wanted or count + padding, self.max_length)] if self._dynamic else self.buckets
        fitting = [length for length in lengths if length >= count and wanted in (None, length)]
        if not count or not fitting:
            raise _too_long(count, wanted or self.max_length)
        return fitting[0]

    def _run(self, rows: Sequence[Sequence[int]], length: int, padding: Sequence[int]) -> list[np.ndarray]:
        name = DYNAMIC_NAMES.get(self.settings.output) if self._dynamic else None
        pairs = zip(
            self._call(rows, length, padding)[name or self.settings.output].astype(np.float32), rows, strict=True
        )
        return [output[: len(ids)] if self.settings.per_token else output for output, ids in pairs]

    def _call(self, rows: Sequence[Sequence[int]], length: int, padding: Sequence[int]) -> Arrays:
        padded = np.array([[*ids, *padding, *[self.settings.pad_id] * length][:length] for ids in rows])
        real = np.arange(length) < np.array([[len(ids)] for ids in rows])
        if self._table is None:
            inputs = {"input_ids": padded, "attention_mask": real}
        else:
            inputs = {"x": self._table[padded], "kmask": np.where(real, 0, PADDING)[None, None]}
        function = DYNAMIC if self._dynamic else f"L{length}"
        types = self.runner.functions[function].inputs
        return self.runner.run(function, {key: value.astype(types[key].dtype) for key, value in inputs.items()})

    def tokenize(self, text: str) -> Any:
        tokens = self.tokenizer.encode(text)
        limit = min(self.max_length, self.settings.max_tokens or sys.maxsize)
        if len(tokens) <= limit:
            return tokens
        if not self.truncate:
            raise _too_long(len(tokens), limit)
        warnings.warn(f"{len(tokens)} tokens were cut to {limit}.", TruncatedInput, stacklevel=3)
        # The special tokens go on after the cut, so that the text still ends in one.
        body = self.tokenizer.encode(text, add_special_tokens=False)
        body.truncate(limit - (len(tokens) - len(body)), direction=self.settings.truncation_side)
        return self.tokenizer.post_process(body)


def _too_long(count: int, limit: int) -> KilnError:
    return KilnError(
        f"The input has {count} tokens, and this release takes 1 to {limit}. "
        "Split the text, add a bucket, or set `truncate: true` on the graph."
    )
