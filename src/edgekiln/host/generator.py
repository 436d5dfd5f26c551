"""Turns text into text, with a causal model or an encoder-decoder."""

import re
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host.chat import ChatTemplate, Messages
from edgekiln.host.decoding import Decoded, Decoder, Rules, steps
from edgekiln.host.encoder import PADDING, EncoderHost, Marks
from edgekiln.host.files import CHAT_TEMPLATE, EMBEDDINGS, HOST_FILE, TOKENIZER, DecoderFile
from edgekiln.host.runner import Arrays, Runner
from edgekiln.host.sampling import sampler
from edgekiln.host.tokenizing import check_characters, open_tokenizer

_OPEN_END = re.compile(r"\s+(\S{0,3}\s*)?$")  # Where a space may yet be taken out, as in "do n't".


class TruncatedOutput(UserWarning):
    """Decoding stopped before the model had ended its text."""


def output_limit(source_tokens: int, ratio: float) -> int:
    return int(ratio * source_tokens) + 10


class CausalHost:
    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        self.runner, self.truncate, self.executed_by = runner, truncate, runner.executed_by
        self.settings, self._folder = DecoderFile.load(folder / HOST_FILE), folder
        content = (folder / TOKENIZER).read_text("utf-8")
        self.tokenizer = open_tokenizer(content, splits_special_tokens=self.settings.splits_special_tokens)
        self._decoder = Decoder(
            folder, runner, self.settings.positions, self.settings.rolling_slots, self.settings.resumes
        )
        self._table = None if self._decoder.takes_ids else np.load(folder / EMBEDDINGS, mmap_mode="r")
        self.rules = Rules(self.settings.end_ids, self.settings.bans, self.settings.score_rules)
        self._inputs_begun = 0

    def generate(
        self,
        text: str | Messages,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> str:
        """The new text. It is greedy unless asked otherwise. Overrunning the cache is an error without `truncate`."""
        return "".join(self.stream(text, max_new_tokens, temperature, top_k, top_p, seed))

    def stream(
        self,
        text: str | Messages,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """The same in pieces, each as soon as no later token can change it."""
        if max_new_tokens is not None and max_new_tokens < 0:
            raise KilnError(f"max_new_tokens is {max_new_tokens}. Give 0 or more.")
        draw = sampler(self.settings.sampling, temperature, top_k, top_p, seed)
        return self._pieces(self.prompt(text), max_new_tokens, replace(self.rules, choose=draw) if draw else self.rules)

    def logits(self, text: str | Messages) -> np.ndarray:
        """[tokens, vocabulary]: row i scores what follows token i. A plain text is not put into the chat template."""
        ids = self.tokenizer.encode(text).ids if isinstance(text, str) else self.prompt(text)
        if not 0 < len(ids) <= (slots := self._decoder.cache.slots):
            raise KilnError(
                f"The input has {len(ids)} tokens, and the cache takes 1 to {slots}. "
                "Shorten it, or raise `cache_length`."
            )
        return np.stack(self.decode(ids[:1], 0, [*ids[1:], 0]).scores)

    def prompt(self, text: str | Messages) -> list[int]:
        adds = self.settings.add_special_tokens and isinstance(text, str)
        check_characters(whole := self.prompt_text(text))
        return self.tokenizer.encode(whole, add_special_tokens=adds).ids

    def prompt_text(self, text: str | Messages) -> str:
        if not isinstance(text, str):
            return self._template.render(text)
        if self.settings.is_dated:
            return self._template.render([{"role": "user", "content": self.settings.prefix + text}])
        return self.settings.prefix + (text.strip() if self.settings.strip else text) + self.settings.suffix

    def decode(
        self, prompt: Sequence[int], limit: int, forced: Sequence[int] | None = None, rules: Rules | None = None
    ) -> Decoded:
        """It also stops when the cache is full."""
        return [Decoded(), *self._steps(prompt, limit, forced, rules or self.rules)][-1]

    def text_of(self, tokens: Sequence[int]) -> str:
        text = self.tokenizer.decode([token for token in tokens if token not in self.settings.end_ids])
        for old, new in self.settings.clean_up:
            text = text.replace(old, new)
        return text

    def answer(self, text: str, max_new_tokens: int | None = None) -> dict[str, Any]:
        """What `edgekiln run` prints."""
        return {"text": self.generate(text, max_new_tokens)}

    @cached_property
    def _template(self) -> ChatTemplate:
        if not (path := self._folder / CHAT_TEMPLATE).exists():
            raise KilnError(f"{self._folder}: this model has no chat template, so it takes no messages. Give a text.")
        return ChatTemplate(path.read_text("utf-8"), self.settings.special_tokens)

    def _pieces(self, prompt: Sequence[int], max_new_tokens: int | None, rules: Rules) -> Iterator[str]:
        limit = self._usual_limit(prompt) if max_new_tokens is None else max_new_tokens
        decoded, given = Decoded(), ""
        for decoded in self._steps(prompt, limit, None, rules):
            decoded.scores.clear()
            # A character can span tokens, and until its last byte has come it is decoded as U+FFFD.
            settled = self.text_of(decoded.tokens).rstrip("\ufffd")
            settled = _OPEN_END.sub("", settled) if self.settings.clean_up else settled
            if settled.startswith(given) and settled != given:
                yield settled[len(given) :]
                given = settled
        if rest := self.text_of(decoded.tokens)[len(given) :]:
            yield rest
        if not decoded.ended and len(decoded.tokens) < limit and not self.truncate:
            raise KilnError(
                f"The output fills the cache of {self._decoder.cache.slots} after {len(decoded.tokens)} tokens. "
                "Give `max_new_tokens`, raise `cache_length`, or set `truncate: true` on the graph."
            )
        if not decoded.ended and len(decoded.tokens) != max_new_tokens:
            warnings.warn(f"The output was cut after {len(decoded.tokens)} tokens.", TruncatedOutput, stacklevel=3)

    def _usual_limit(self, prompt: Sequence[int]) -> int:
        return self._decoder.cache.slots + 1

    def _begin(self, prompt: Sequence[int]) -> Sequence[int]:
        """Gives the tokens that the decoder starts on."""
        self._decoder.begin()
        return prompt

    def _steps(
        self, prompt: Sequence[int], limit: int, forced: Sequence[int] | None, rules: Rules
    ) -> Iterator[Decoded]:
        self._inputs_begun = this = self._inputs_begun + 1
        started = time.perf_counter()
        start = self._begin(prompt)
        seconds = 0.0 if start is prompt else time.perf_counter() - started
        room = max(self._decoder.cache.slots - len(start), 0) + 1  # The last token is not fed back.

        def advance(tokens: Sequence[int]) -> np.ndarray:
            if this != self._inputs_begun:
                raise KilnError("Another input has taken the cache from this stream. Load the release once for each.")
            ids = np.array(tokens[-1:] or start, np.int64)
            rows, unplaced = ids if self._table is None else self._table[ids], self.settings.unplaced_id
            return self._decoder.feed(rows, None if unplaced is None else ids != unplaced)

        for decoded in steps(advance, limit, rules, start, forced, room):
            decoded.encoder_seconds = seconds
            yield decoded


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

    def prompt(self, text: str | Messages) -> list[int]:
        if not isinstance(text, str):
            raise KilnError("An encoder-decoder takes no messages. Give a text.")
        return self.encoder.tokenize(self.settings.prefix + text).ids

    def logits(self, text: str | Messages) -> np.ndarray:
        raise KilnError("`logits` is for a causal model. Use `generate`.")

    def _begin(self, prompt: Sequence[int]) -> Sequence[int]:
        memory, kind = self.encoder.memory(prompt), self._decoder.inputs["cross_keys"]
        padded, count = np.zeros((2, *kind.shape), kind.dtype), memory.shape[3]
        padded[:, :, :, :count] = memory
        mask = np.where(np.arange(kind.shape[2]) < count, 0, PADDING)[None, None, None]
        self._decoder.begin(cross_keys=padded[0], cross_values=padded[1], cross_mask=mask)
        return self.settings.start_ids

    def _usual_limit(self, prompt: Sequence[int]) -> int:
        return output_limit(len(prompt), self.settings.length_ratio)
