"""Turns text into text, with a causal model or an encoder-decoder."""

import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from edgekiln.errors import KilnError
from edgekiln.host.decoding import Decoded, Decoder, Rules, decode
from edgekiln.host.encoder import PADDING, EncoderHost, Marks
from edgekiln.host.files import EMBEDDINGS, HOST_FILE, TOKENIZER, DecoderFile
from edgekiln.host.runner import Arrays, Runner


class TruncatedOutput(UserWarning):
    """Decoding stopped before the model had ended its text."""


def output_limit(source_tokens: int, ratio: float) -> int:
    return int(ratio * source_tokens) + 10


class CausalHost:
    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        self.runner, self.truncate, self.executed_by = runner, truncate, runner.executed_by
        self.settings = DecoderFile.load(folder / HOST_FILE)
        self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        self._table = np.load(folder / EMBEDDINGS, mmap_mode="r")
        self._decoder = Decoder(
            folder, runner, self.settings.positions, self.settings.rolling_slots, self.settings.resumes
        )
        self._rules = Rules(self.settings.end_ids, self.settings.bans, self.settings.score_rules)

    def generate(self, text: str, max_new_tokens: int | None = None) -> str:
        """The new text, decoded greedily. Overrunning the cache is an error, unless `truncate` is set."""
        if max_new_tokens is not None and max_new_tokens < 0:
            raise KilnError(f"max_new_tokens is {max_new_tokens}. Give 0 or more.")
        prompt = self.prompt(text)
        limit = self._usual_limit(prompt) if max_new_tokens is None else max_new_tokens
        decoded = self.decode(prompt, limit)
        if not decoded.ended and len(decoded.tokens) < limit and not self.truncate:
            raise KilnError(
                f"The output fills the cache of {self._decoder.cache.slots} after {len(decoded.tokens)} tokens. "
                "Give `max_new_tokens`, raise `cache_length`, or set `truncate: true` on the graph."
            )
        if not decoded.ended and len(decoded.tokens) != max_new_tokens:
            warnings.warn(f"The output was cut after {len(decoded.tokens)} tokens.", TruncatedOutput, stacklevel=2)
        return self.text_of(decoded.tokens)

    def prompt(self, text: str) -> list[int]:
        if self.settings.strip:
            text = text.strip()
        whole = self.settings.prefix + text + self.settings.suffix
        return self.tokenizer.encode(whole, add_special_tokens=self.settings.add_special_tokens).ids

    def decode(self, prompt: Sequence[int], limit: int, forced: Sequence[int] | None = None) -> Decoded:
        """It also stops when the cache is full."""
        self._decoder.begin()
        return self._continue(prompt, limit, forced)

    def text_of(self, tokens: Sequence[int]) -> str:
        text = self.tokenizer.decode([token for token in tokens if token not in self.settings.end_ids])
        for old, new in self.settings.clean_up:
            text = text.replace(old, new)
        return text

    def answer(self, text: str, max_new_tokens: int | None = None) -> dict[str, Any]:
        """What `edgekiln run` prints."""
        return {"text": self.generate(text, max_new_tokens)}

    def _usual_limit(self, prompt: Sequence[int]) -> int:
        return self._decoder.cache.slots + 1

    def _continue(self, start: Sequence[int], limit: int, forced: Sequence[int] | None) -> Decoded:
        room = max(self._decoder.cache.slots - len(start), 0) + 1  # The last token is not fed back.

        def advance(tokens: Sequence[int]) -> np.ndarray:
            return self._decoder.feed(self._table[list(tokens[-1:] or start)])

        return decode(advance, limit, self._rules, start, forced, room)


class MemoryHost(EncoderHost):
    """An encoder-decoder's encoder. It gives the keys and values that each decoder layer attends to."""

    def memory(self, ids: Sequence[int], length: int | None = None, padding: Sequence[int] = ()) -> np.ndarray:
        """[2, layers, heads, positions, size], without the padding. A model may put positions of its own in front."""
        length = self._length_for(len(ids), length, len(padding))
        outputs: Arrays = self._call([ids], length, padding)
        both = np.stack([outputs["cross_keys"], outputs["cross_values"]])
        return both[:, :, :, : both.shape[3] - length + len(ids)]

    def encode_ids(
        self, ids: Sequence[int], length: int | None = None, padding: Sequence[int] = (), marks: Marks | None = None
    ) -> np.ndarray:
        """The same with a row for each position."""
        rows = np.moveaxis(self.memory(ids, length, padding), 3, 0)
        return rows.reshape(len(rows), -1).astype(np.float32)


class Seq2SeqHost(CausalHost):
    def __init__(self, folder: Path, runner: Runner, *, encoder: MemoryHost, truncate: bool = False) -> None:
        super().__init__(folder, runner, truncate=truncate)
        self.encoder = encoder

    def prompt(self, text: str) -> list[int]:
        return self.encoder.tokenize(self.settings.prefix + text).ids

    def decode(self, prompt: Sequence[int], limit: int, forced: Sequence[int] | None = None) -> Decoded:
        started = time.perf_counter()
        memory, kind = self.encoder.memory(prompt), self._decoder.inputs["cross_keys"]
        padded, count = np.zeros((2, *kind.shape), kind.dtype), memory.shape[3]
        padded[:, :, :, :count] = memory
        mask = np.where(np.arange(kind.shape[2]) < count, 0, PADDING)[None, None, None]
        self._decoder.begin(cross_keys=padded[0], cross_values=padded[1], cross_mask=mask)
        seconds = time.perf_counter() - started
        decoded = self._continue(self.settings.start_ids, limit, forced)
        decoded.encoder_seconds = seconds
        return decoded

    def _usual_limit(self, prompt: Sequence[int]) -> int:
        return output_limit(len(prompt), self.settings.length_ratio)
