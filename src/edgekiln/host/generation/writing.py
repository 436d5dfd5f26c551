"""Defines the base of the hosts that write text, token by token."""

import json
import re
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host.base import Host
from edgekiln.host.files import EMBEDDINGS, HOST_FILE, TOKENIZER
from edgekiln.host.generation.beams import search
from edgekiln.host.generation.decoding import STEP_INPUTS, Decoded, Decoder, Rules, observed_steps, steps
from edgekiln.host.generation.sampling import sampler
from edgekiln.host.generation.settings import Beams, DecoderFile
from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import Runner
from edgekiln.host.text.chat import Messages
from edgekiln.host.text.tokenizing import TOKEN_INPUTS, open_tokenizer
from edgekiln.host.vectors import Input, Observed

_OPEN_END = re.compile(r"\s+(\S{0,3}\s*)?$")  # Where a space may yet be taken out, as in "do n't".
_BEAMS = (
    "That is done for {num_beams} beams at once, as in transformers, with `length_penalty` {length_penalty} and "
    "`early_stopping` {early_stopping}. If `x` has a row for each, `keys` and `values` have each layer's beams in turn."
)


class TruncatedOutput(UserWarning):
    """Warns that decoding stopped before the model had ended its text."""


class WritingHost(Host, ABC):
    input_meanings = TOKEN_INPUTS | STEP_INPUTS

    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        super().__init__(runner)
        self.truncate = truncate
        self.settings, self._folder = DecoderFile.load(folder / HOST_FILE), folder
        content = (folder / TOKENIZER).read_text("utf-8")
        self.tokenizer = open_tokenizer(content, splits_special_tokens=self.settings.splits_special_tokens)
        self._decoder = Decoder(
            folder, runner, self.settings.positions, self.settings.rolling_slots, self.settings.resumes
        )
        self._table = None if self._decoder.takes_ids else np.load(folder / EMBEDDINGS, mmap_mode="r")
        self.rules = Rules(
            self.settings.end_ids, self.settings.bans, self.settings.score_rules, beams=self.settings.beams
        )
        self._inputs_begun = 0

    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        settings = DecoderFile.load(folder / HOST_FILE)
        around = f"Put `{json.dumps(settings.prefix)}` before the text and `{json.dumps(settings.suffix)}` behind it"
        special = "with" if settings.add_special_tokens else "without"
        framing = [f"{around}, and tokenize it {special} special tokens."] if not settings.is_dated else []
        if next(iter(graph.functions.values())).cache_length:  # The runtime does the rest.
            return framing
        start = f"the ids {settings.start_ids}" if settings.start_ids else "those tokens"
        rules = ", ".join(f"`{name}`" for name in settings.score_rules.model_dump(exclude_defaults=True))
        return [
            *framing,
            f"Give the decoder {start}, and then each token that it chooses, up to one of {settings.end_ids}.",
            "It chooses the token with the largest of the `logits`"
            + (f", after {rules} from `host.json` as transformers applies them." if rules else "."),
        ] + ([_BEAMS.format(**dict(settings.beams))] if settings.beams.num_beams > 1 else [])

    def generate(
        self,
        text: str | Messages,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> str:
        """Gives the new text.

        It is greedy, or searches with the model's beams, unless asked to draw.
        Overrunning the cache is an error without `truncate`.
        """
        rules = self._rules_for(max_new_tokens, temperature, top_k, top_p, seed)
        *_, tokens = self._growing(self.prompt(text), max_new_tokens, rules)
        return self.text_of(tokens)

    def stream(
        self,
        text: str | Messages,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Yields the text of `generate` in pieces, each as soon as no later token can change it."""
        rules = self._rules_for(max_new_tokens, temperature, top_k, top_p, seed)
        return self._pieces(self._growing(self.prompt(text), max_new_tokens, rules))

    @abstractmethod
    def prompt(self, text: str | Messages) -> list[int]:
        """Gives the token ids that the model is asked with."""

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
        """Gives what `edgekiln run` prints."""
        return {"text": self.generate(text, max_new_tokens)}

    def observe(self, given: Input, folder: Path) -> Observed:
        """Without `max_new_tokens` it only tokenizes."""
        prompt = self.prompt(given.text)
        if not given.max_new_tokens:
            return Observed(ids=prompt)
        decoded = self.decode(prompt, given.max_new_tokens)
        decoded.scores = decoded.scores or self.decode(prompt, 0, decoded.tokens).scores
        return replace(observed_steps(decoded, given.max_new_tokens), ids=prompt)

    def _rules_for(self, max_new_tokens: int | None, *drawing: Any) -> Rules:
        if max_new_tokens is not None and max_new_tokens < 0:
            raise KilnError(f"max_new_tokens is {max_new_tokens}. Give 0 or more.")
        draw = sampler(self.settings.sampling, *drawing)
        return replace(self.rules, choose=draw, beams=Beams()) if draw else self.rules

    def _pieces(self, growing: Iterator[Sequence[int]]) -> Iterator[str]:
        text = given = ""
        for tokens in growing:
            text = self.text_of(tokens)
            # A character can span tokens, and until its last byte has come it is decoded as U+FFFD.
            settled = text.rstrip("\ufffd")
            settled = _OPEN_END.sub("", settled) if self.settings.clean_up else settled
            if settled.startswith(given) and settled != given:
                yield settled[len(given) :]
                given = settled
        if rest := text[len(given) :]:
            yield rest

    def _growing(self, prompt: Sequence[int], max_new_tokens: int | None, rules: Rules) -> Iterator[Sequence[int]]:
        """Yields all the new tokens so far: none at first, and then those after each step."""
        limit = self._usual_limit(prompt) if max_new_tokens is None else max_new_tokens
        decoded = Decoded()
        yield []
        for decoded in self._steps(prompt, limit, None, rules):
            decoded.scores.clear()
            yield decoded.tokens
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

        def advance_beams(beams: Sequence[Sequence[int]], parents: Sequence[int]) -> np.ndarray:
            if not beams[0]:
                return np.stack([advance(())] * len(beams))
            assert self._table is not None
            ids = np.array([beam[-1] for beam in beams])
            origins = parents if len(beams[0]) > 1 else [0] * len(beams)
            return self._decoder.feed_beams(self._table[ids], origins, ids != self.settings.unplaced_id)

        is_search = forced is None and rules.beams.num_beams > 1
        found = [search(advance_beams, min(limit, room), rules, start)] if is_search else None
        for decoded in found or steps(advance, limit, rules, start, forced, room):
            decoded.encoder_seconds = seconds
            yield decoded
