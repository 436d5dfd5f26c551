"""Holds how a causal model is prompted and tried: its chat template, whole texts, and a runtime's own loop."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from torch import nn

from edgekiln.errors import KilnError, first_line
from edgekiln.graphs.part import Part
from edgekiln.host.files import CHAT_TEMPLATE, TOKENIZER
from edgekiln.host.generation.decoding import Decoded, Rules
from edgekiln.host.generation.settings import ScoreRules
from edgekiln.host.runner import RuntimeTokenizer
from edgekiln.host.text import clock
from edgekiln.host.text.runtime_tokenizer import RuntimeSpelling
from edgekiln.tasks.answers import Answer, Predictions
from edgekiln.tasks.generation.generative import Case, answer_of
from edgekiln.tasks.generation.text import TextGeneration
from edgekiln.tasks.own_inputs import AWKWARD_TEXTS
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.stock.token_checks import check_awkward_texts, check_ids
from edgekiln.tasks.stock.tokenizer_files import as_the_host_opens_it
from edgekiln.tasks.task import Trial

STAND_IN = "\u2063message\u2063"
# Where activations are rounded, another chunk size or thread count moves a logit by some tenths.
_NEAR_TIE = 1.5
_HOSTS, _RUNTIMES = "the chat template or tokenizer of the host", "the chat template or tokenizer of the runtime"
_CONVERSATION = (
    {"role": "system", "content": "Answer briefly."},
    {"role": "user", "content": "Wie spät ist es?"},
    {"role": "assistant", "content": "It is 12:30."},
    {"role": "user", "content": "Thanks.\nAnd in 東京?"},
)


class LanguageModel(TextGeneration):
    """A part that `is_language_model` derives from this. It can be built in int4 and for a runtime."""

    @abstractmethod
    def fused_part(self, model: nn.Module) -> Part:
        """Gives the function for a runtime, whose attention keeps the cache itself."""

    def prompt(self, text: str) -> list[int]:
        """Tokenizes a prompt by the tokenizer's own template, so that parity checks the host's frame against it."""
        text, chat = self.generation.prefix + text, self.generation.chat
        return self.tokenizer(self.in_chat(text) if chat else text, add_special_tokens=not chat)["input_ids"]

    def in_chat(self, text: str) -> str:
        if not self.tokenizer.chat_template:
            raise KilnError("config.yaml: the source's tokenizer has no chat template. Remove `generation.chat`.")
        return self._rendered([{"role": "user", "content": text}])

    @cached_property
    def frame(self) -> tuple[str, str]:
        """Gives what goes before and behind the user's text. An app then needs no template engine."""
        before, _, behind = self.in_chat(STAND_IN).partition(STAND_IN) if self.generation.chat else ("", "", "")
        return before + self.generation.prefix, behind

    def openings(self, samples: Sequence[Sample]) -> list[list[int]]:
        """Gives each sample as a prompt and, for a chat model, also as plain text."""
        plain = [self.tokenizer(sample.text)["input_ids"] for sample in samples if self.generation.chat]
        return [ids for ids in (*(self.prompt(sample.text) for sample in samples), *plain) if ids]

    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        for trial in super().trials(samples, lengths, truncate=truncate):
            is_last = trial.edge and trial.name == "after another input"
            yield replace(trial, run=partial(self._after_a_conversation, trial)) if is_last else trial

    def check_tokenizer(self, runtimes: Sequence[Callable[[Path], Any]], folder: Path) -> None:
        check_awkward_texts(self.tokenizer, as_the_host_opens_it(self.tokenizer).encode)
        if not runtimes:
            return
        names = {"tokenizer": TOKENIZER, "template": CHAT_TEMPLATE, "tokenizer_config": "tokenizer_config.json"}
        template = self.tokenizer.get_chat_template() if self.tokenizer.chat_template else ""
        self._runtime_spelling.write(
            {role: folder / name for role, name in names.items()}, template, self._special_tokens
        )
        for open_tokenizer in runtimes:
            try:
                self._check_runtime(open_tokenizer(folder))
            except (KilnError, RuntimeError, ValueError) as error:
                raise KilnError(
                    f"config.yaml: {first_line(error)}. Remove `runtime` from the release, "
                    "and edgekiln's own host runs it."
                ) from error

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return super().metrics(samples) | {"kl_mean", "kl_edges", "runtime_kl_ratio", "perplexity_ratio"}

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
        check_ids(self.tokenizer, _HOSTS, host.prompt(text), case.prompt)
        own = self._by_the_runtime(case, host) if host.runner.loop else host.decode(case.prompt, case.limit)
        answer = answer_of(case, host, case.prompt, own)
        within = np.reshape(
            host.decode(case.prompt[:first], 0, case.prompt[first:]).scores, (-1, answer.values.shape[1])
        )
        return replace(answer, predictions=self._predictions(case, within.astype(np.float32), answer.values))

    def _predictions(self, case: Case, within: np.ndarray, after: np.ndarray) -> Predictions:
        """Predicts a sample's whole text.

        A chat goes on with the model's answer, which has no perplexity worth comparing.
        """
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
        """Gives the tokens that the runtime's own loop gives.

        Its logits must call for them, and its end for the last.
        """
        assert case.sample
        loop, limit = host.runner.loop, min(case.limit, self.sizes.cache - len(case.prompt) - 1)
        self._check_runtimes_prompt(loop.tokenizer, self._asking(case.sample.text))
        text = self._runtime_spelling.text(
            host.prompt_text(case.sample.text), add_special_tokens=not self.generation.chat
        )
        written = loop.generate(text, case.prompt, limit) if limit > 0 else []
        self._check_runtimes_text(loop.tokenizer, written)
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
        check_awkward_texts(self.tokenizer, host.tokenizer.encode)
        for messages in self._conversations():
            check_ids(self.tokenizer, _HOSTS, host.prompt(messages), self._ids(self._rendered(messages)))
        if host.runner.loop:
            self._check_runtime(host.runner.loop.tokenizer)
        return trial.run(host)

    def _conversations(self) -> Iterator[Sequence[dict[str, str]]]:
        """Some templates take no system turn."""
        for messages in (_CONVERSATION, _CONVERSATION[1:]) if self.tokenizer.chat_template else ():
            with suppress(TemplateError, TypeError):
                self._rendered(messages)
                yield messages

    def _check_runtime(self, runtime: RuntimeTokenizer) -> None:
        for messages in self._conversations():
            self._check_runtimes_prompt(runtime, messages)
        for text in filter(None, AWKWARD_TEXTS):
            self._check_runtimes_prompt(runtime, self._asking(text))
            self._check_runtimes_text(runtime, self._ids(text))

    def _check_runtimes_prompt(self, runtime: RuntimeTokenizer, given: str | Sequence[dict[str, str]]) -> None:
        """A runtime that applies the chat template itself writes today's date."""
        is_text = isinstance(given, str)
        text = given if isinstance(given, str) else self._rendered_today(given)
        spelled = self._runtime_spelling.text(text, add_special_tokens=is_text)
        messages = () if isinstance(given, str) else given
        ids = runtime.prompt(
            spelled, [each | {"content": self._runtime_spelling.composed(each["content"])} for each in messages]
        )
        check_ids(self.tokenizer, _RUNTIMES, ids, self.tokenizer(text, add_special_tokens=is_text)["input_ids"])

    def _check_runtimes_text(self, runtime: RuntimeTokenizer, tokens: Sequence[int]) -> None:
        """Only whole characters can be compared, and a runtime keeps the space that the first word begins with."""
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        spoken = [token for token in tokens if token not in special and token < len(self.tokenizer)]
        expected = self.tokenizer.decode(spoken, clean_up_tokenization_spaces=False)
        if "\ufffd" not in expected and (text := runtime.text_of(spoken)).lstrip() != expected.lstrip():
            raise KilnError(f"the runtime decodes {expected!r} as {text!r}")

    def _asking(self, text: str) -> str | list[dict[str, str]]:
        text = self.generation.prefix + text
        return [{"role": "user", "content": text}] if self.generation.chat else text

    @cached_property
    def _runtime_spelling(self) -> RuntimeSpelling:
        return RuntimeSpelling(self.target_tokenizer.to_str())

    @property
    def _special_tokens(self) -> dict[str, str]:
        return {name: token for name, token in self.tokenizer.special_tokens_map.items() if isinstance(token, str)}

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _rendered(self, messages: Any) -> str:
        with clock.in_transformers():
            return self._rendered_today(messages)

    def _rendered_today(self, messages: Any) -> str:
        return self.tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
