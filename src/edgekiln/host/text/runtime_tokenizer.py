"""Writes a tokenizer and a chat template in the terms that a language model's runtime understands."""

import json
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from edgekiln.host.files import CHAT_TEMPLATE, HOST_FILE, TOKENIZER
from edgekiln.host.generation.settings import DecoderFile


class RuntimeSpelling:
    """Spells a prompt for a runtime, whose tokenizer knows only some of the library's steps."""

    def __init__(self, content: str) -> None:
        self._tokenizer, self._settings = Tokenizer.from_str(content), json.loads(content)
        steps = self._settings["pre_tokenizer"] or {}
        self._metaspace = steps if steps.get("type") == "Metaspace" and not steps["split"] else None
        self._added = tuple(token["content"] for token in self._settings["added_tokens"])
        # genai ignores this step, and ExecuTorch's runner drops accents in it, so it is left to the app.
        self.needs_nfc = self._settings["normalizer"] == {"type": "NFC"}

    def composed(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self.needs_nfc else text

    def text(self, prompt: str, *, add_special_tokens: bool) -> str:
        """Gives the text for which a runtime gives the prompt's ids. It adds no first token or space itself."""
        wants_space = self._metaspace and self._metaspace["prepend_scheme"] == "first"
        space = " " if wants_space and prompt and not prompt.startswith((" ", *self._added)) else ""
        tokens = self._tokenizer.encode("a", add_special_tokens=add_special_tokens)
        return "".join(tokens.tokens[: [*tokens.special_tokens_mask, 0].index(0)]) + space + self.composed(prompt)

    def write(self, outputs: Mapping[str, Path], template: str, special_tokens: Mapping[str, str]) -> None:
        """`outputs` has the paths of the `tokenizer` and the `template`, and perhaps of a `tokenizer_config`."""
        outputs["tokenizer"].write_text(json.dumps(self._rewritten(), ensure_ascii=False), encoding="utf-8")
        outputs["template"].write_text(template and self._opened(template, special_tokens), encoding="utf-8")
        if "tokenizer_config" in outputs:
            config = {"tokenizer_class": "PreTrainedTokenizerFast", **special_tokens}
            outputs["tokenizer_config"].write_text(json.dumps(config, indent=2, ensure_ascii=False), encoding="utf-8")

    def _opened(self, template: str, special_tokens: Mapping[str, str]) -> str:
        from edgekiln.host.text.chat import ChatTemplate  # Other releases are spared Jinja.

        prompt = ChatTemplate(template, special_tokens).render([{"role": "user", "content": "a"}])
        return (
            template if self.text(prompt, add_special_tokens=False) == self.composed(prompt) else "{{ ' ' }}" + template
        )

    def _rewritten(self) -> dict[str, Any]:
        settings = self._settings | ({"normalizer": None} if self.needs_nfc else {})
        if steps := self._metaspace:
            marking = {"type": "Replace", "pattern": {"String": " "}, "content": steps["replacement"]}
            first = [{"type": "Prepend", "prepend": steps["replacement"]}] * (steps["prepend_scheme"] == "always")
            own = [*filter(None, [settings["normalizer"]]), *first, marking]
            # genai puts a space before every piece of a text if it finds a sequence here.
            normalizer = {"type": "Sequence", "normalizers": own} if own[1:] else marking
            settings |= {"pre_tokenizer": None, "normalizer": normalizer}
        if (decoder := settings["decoder"] or {}).get("type") == "Sequence":
            # A runtime decodes token by token, so this step would take the space from the start of every word.
            settings["decoder"] = decoder | {"decoders": [x for x in decoder["decoders"] if x["type"] != "Strip"]}
        return settings


def write_for_runtime(host: Path, outputs: Mapping[str, Path]) -> None:
    """Writes a runtime's tokenizer and template, from those in a host's folder."""
    template = (host / CHAT_TEMPLATE).read_text("utf-8") if (host / CHAT_TEMPLATE).exists() else ""
    special_tokens = DecoderFile.load(host / HOST_FILE).special_tokens
    RuntimeSpelling((host / TOKENIZER).read_text("utf-8")).write(outputs, template, special_tokens)
