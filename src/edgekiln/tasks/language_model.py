"""Holds how a causal model is prompted and tried: its chat template, whole texts, and a runtime's own loop."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from jinja2 import TemplateError
from torch import nn

from edgekiln.errors import KilnError
from edgekiln.host.decoding import Decoded, Rules
from edgekiln.host.files import ScoreRules
from edgekiln.tasks.answers import Answer, Predictions
from edgekiln.tasks.generative import Case, answer_of
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.task import Trial
from edgekiln.tasks.text_generation import TextGeneration

STAND_IN = "\u2063message\u2063"
# Where activations are rounded, another chunk size or thread count moves a logit by some tenths.
_NEAR_TIE = 1.5
_CONVERSATION = (
    {"role": "system", "content": "Answer briefly."},
    {"role": "user", "content": "Wie spät ist es?"},
    {"role": "assistant", "content": "It is 12:30."},
    {"role": "user", "content": "Thanks.\nAnd in 東京?"},
)


class LanguageModel(TextGeneration):
    def prompt(self, text: str) -> list[int]:
        """By the tokenizer's own template, so that parity checks the host's frame against it."""
        text, chat = self.generation.prefix + text, self.generation.chat
        return self.tokenizer(self.in_chat(text) if chat else text, add_special_tokens=not chat)["input_ids"]

    def in_chat(self, text: str) -> str:
        if not self.tokenizer.chat_template:
            raise KilnError("config.yaml: the source's tokenizer has no chat template. Remove `generation.chat`.")
        return self._rendered([{"role": "user", "content": text}])

    @cached_property
    def frame(self) -> tuple[str, str]:
        """What goes before and behind the user's text. An app then needs no template engine."""
        before, _, behind = self.in_chat(STAND_IN).partition(STAND_IN) if self.generation.chat else ("", "", "")
        return before + self.generation.prefix, behind

    def openings(self, samples: Sequence[Sample]) -> list[list[int]]:
        """Each sample as a prompt and, for a chat model, also as plain text."""
        plain = [self.tokenizer(sample.text)["input_ids"] for sample in samples if self.generation.chat]
        return [ids for ids in (*(self.prompt(sample.text) for sample in samples), *plain) if ids]

    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        for trial in super().trials(samples, lengths, truncate=truncate):
            is_last = trial.edge and trial.name == "after another input"
            yield replace(trial, run=partial(self._after_a_conversation, trial)) if is_last else trial

    def _values(self, case: Case, model: nn.Module) -> Answer:
        tokens, first = self._tokens(case, model), self._first_judged(case)
        scores = self.logits(model, case.prompt[:first], [*case.prompt[first:], *tokens[:-1]]).numpy()
        within = len(case.prompt) - first
        return Answer(scores[within:], predictions=self._predictions(case, scores[:within], scores[within:]))

    def _answer(self, case: Case, model: nn.Module) -> Answer:
        answer, first = super()._answer(case, model), self._first_judged(case)
        within = self.logits(model, case.prompt[:first], case.prompt[first:]).numpy()[:-1]
        return replace(answer, predictions=self._predictions(case, within, answer.values))

    def _hosts_values(self, case: Case, host: Any) -> Answer:
        scores = np.stack(host.decode(case.prompt, 0, case.tokens).scores)
        return Answer(scores, predictions=Predictions(scores, (), is_made_up=True))

    def _hosts_answer(self, case: Case, host: Any) -> Answer:
        assert case.sample
        text, first = case.sample.text, self._first_judged(case)
        messages = [{"role": "user", "content": self.generation.prefix + text}] if self.generation.chat else None
        self._check_prompt(host, text, messages, case.prompt)
        own = self._by_the_runtime(case, host) if host.runner.loop else host.decode(case.prompt, case.limit)
        answer = answer_of(case, host, case.prompt, own)
        within = np.reshape(
            host.decode(case.prompt[:first], 0, case.prompt[first:]).scores, (-1, answer.values.shape[1])
        )
        return replace(answer, predictions=self._predictions(case, within.astype(np.float32), answer.values))

    def _predictions(self, case: Case, within: np.ndarray, after: np.ndarray) -> Predictions:
        """A sample's whole text. A chat goes on with the model's answer, which has no perplexity worth comparing."""
        if case.sample is None:
            return Predictions(after, (), is_made_up=True)
        scores = np.concatenate([within, after if self.generation.chat else after[:1]])
        return Predictions(scores, case.prompt[self._first_judged(case) :])

    def _first_judged(self, case: Case) -> int:
        """What all prompts begin with is left out: calibration has seen it, so it would flatter the mean."""
        return min(self._frame_tokens + 1, len(case.prompt)) if case.sample else len(case.prompt)

    @cached_property
    def _frame_tokens(self) -> int:
        return len(self.tokenizer(self.frame[0], add_special_tokens=False)["input_ids"])

    def _by_the_runtime(self, case: Case, host: Any) -> Decoded:
        """The tokens that the runtime's own loop gives. Its logits must call for them, and its end for the last."""
        assert case.sample
        loop, limit = host.runner.loop, min(case.limit, self.sizes.cache - len(case.prompt) - 1)
        written = loop.generate(host.prompt_text(case.sample.text), case.prompt, limit) if limit > 0 else []
        left = list(written)

        def follow(scores: np.ndarray) -> int:
            token = left.pop(0) if left else int(scores.argmax())
            return token if scores[token] >= scores.max() - _NEAR_TIE else int(scores.argmax())

        applied = ScoreRules(**host.rules.settings.model_dump(include=loop.score_rules))
        own = host.decode(case.prompt, case.limit, rules=Rules(host.rules.end_ids, (), applied, choose=follow))
        if own.tokens[: max(limit, 0)] != written:
            theirs, ours = (self.tokenizer.decode(tokens) for tokens in (written, own.tokens))
            raise KilnError(f"the runtime's own loop writes {theirs!r}, but its logits give {ours!r}")
        return own

    def _after_a_conversation(self, trial: Trial, host: Any) -> np.ndarray | Answer:
        """Some templates take no system turn."""
        for messages in (_CONVERSATION, _CONVERSATION[1:]) if self.tokenizer.chat_template else ():
            try:
                expected = self.tokenizer(self._rendered(messages), add_special_tokens=False)["input_ids"]
            except (TemplateError, TypeError):
                continue
            self._check_prompt(host, messages, messages, expected)
        return trial.run(host)

    def _check_prompt(self, host: Any, given: Any, messages: Any, expected: Sequence[int]) -> None:
        """Exactly, as a wrong token may move the logits less than rounding does."""
        found = {"the host": host.prompt(given)}
        if host.runner.loop:
            found["the runtime"] = host.runner.loop.prompt(host.prompt_text(given), messages)
        for who, ids in found.items():
            if ids != list(expected):
                place = next(
                    (i for i, (a, b) in enumerate(zip(ids, expected, strict=False)) if a != b),
                    min(len(ids), len(expected)),
                )
                ours, theirs = (
                    self.tokenizer.convert_ids_to_tokens(each[place : place + 4]) for each in (ids, expected)
                )
                raise KilnError(
                    f"the chat template or tokenizer of {who} gives {ours} at token {place + 1}, not {theirs}"
                )

    def _rendered(self, messages: Any) -> str:
        return self.tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
