"""Continues a text, or answers messages, with a causal language model."""

from functools import cached_property

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host.files import CHAT_TEMPLATE
from edgekiln.host.generation.writing import WritingHost
from edgekiln.host.text.chat import ChatTemplate, Messages
from edgekiln.host.text.tokenizing import check_characters


class CausalHost(WritingHost):
    def logits(self, text: str | Messages) -> np.ndarray:
        """Gives [tokens, vocabulary]: row i scores what follows token i.

        A plain text is not put into the chat template.
        """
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

    @cached_property
    def _template(self) -> ChatTemplate:
        if not (path := self._folder / CHAT_TEMPLATE).exists():
            raise KilnError(f"{self._folder}: this model has no chat template, so it takes no messages. Give a text.")
        return ChatTemplate(path.read_text("utf-8"), self.settings.special_tokens)
