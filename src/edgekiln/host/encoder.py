"""The host of a text encoder: tokenize, pick a bucket, pad, look up, run, and cut the padding off."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from edgekiln.errors import KilnError
from edgekiln.host.files import EMBEDDINGS, HOST_FILE, TOKENIZER, HostFile
from edgekiln.host.runner import Runner

PADDING = -1e4


class TruncatedInput(UserWarning):
    """A text was cut to the largest bucket."""


class EncoderHost:
    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        self.runner, self.truncate = runner, truncate
        self.settings = HostFile.load(folder / HOST_FILE)
        self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        self.buckets = sorted(int(name.removeprefix("L")) for name in runner.functions)
        looks_up = "x" in runner.functions[f"L{self.buckets[0]}"].inputs
        self._table = np.load(folder / EMBEDDINGS, mmap_mode="r") if looks_up else None

    def encode(self, text: str) -> np.ndarray:
        """Float32 [tokens, width]; [width] if the head gives one row for the whole text."""
        return self.encode_ids(self._tokenize(text).ids)

    def encode_ids(self, ids: Sequence[int], length: int | None = None, padding: Sequence[int] = ()) -> np.ndarray:
        """`length` picks a bucket other than the smallest that fits; `padding` is ids to pad with."""
        fitting = [bucket for bucket in self.buckets if bucket >= len(ids) and length in (None, bucket)]
        if not len(ids) or not fitting:
            raise KilnError(
                f"The input has {len(ids)} tokens, and this release takes 1 to {length or self.buckets[-1]}. "
                "Split the text, add a bucket, or set `truncate: true` on the graph."
            )
        length, function = fitting[0], f"L{fitting[0]}"
        padded = np.array([[*ids, *padding, *[self.settings.pad_id] * length][:length]])
        real = np.arange(length)[None] < len(ids)
        if self._table is None:
            inputs = {"input_ids": padded, "attention_mask": real}
        else:
            inputs = {"x": self._table[padded], "kmask": np.where(real, 0, PADDING)[None, None]}
        types = self.runner.functions[function].inputs
        outputs = self.runner.run(function, {name: value.astype(types[name].dtype) for name, value in inputs.items()})
        output = outputs[self.settings.output][0].astype(np.float32)
        return output[: len(ids)] if self.settings.per_token else output

    def labels(self, text: str) -> list[dict[str, Any]]:
        """The best label for each token, with its place in the text, or one for the whole text."""
        if self.settings.output != "logits":
            raise KilnError("This release has no head that gives labels. Use encode().")
        tokens = self._tokenize(text)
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

    def _tokenize(self, text: str) -> Any:
        tokens = self.tokenizer.encode(text)
        if len(tokens) <= self.buckets[-1] or not self.truncate:
            return tokens
        warnings.warn(f"{len(tokens)} tokens were cut to {self.buckets[-1]}.", TruncatedInput, stacklevel=3)
        # The special tokens go on after the cut, so that the text still ends in one.
        body = self.tokenizer.encode(text, add_special_tokens=False)
        body.truncate(self.buckets[-1] - (len(tokens) - len(body)), direction=self.settings.truncation_side)
        return self.tokenizer.post_process(body)
