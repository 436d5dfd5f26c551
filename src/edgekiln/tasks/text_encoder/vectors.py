"""Chooses a text encoder's test vectors."""

from typing import Any

from edgekiln.host.vectors import Input
from edgekiln.tasks.own_inputs import PHRASES
from edgekiln.tasks.vector_texts import limit_texts, short_texts


def text_inputs(host: Any, *, needs_pair: bool = False) -> dict[str, Input]:
    tokenizer, prompts = host.tokenizer, getattr(host.settings, "prompts", {})
    prompt = prompts.get(getattr(host.settings, "default_prompt_name", None), "")
    short = short_texts(tokenizer)
    inputs = {}
    if not needs_pair:
        texts = short | limit_texts(tokenizer, lambda text: len(tokenizer.encode(prompt + text)), host.limit)
        inputs = {name: Input(text=text) for name, text in texts.items()}
        inputs |= {f"prompt {name}": Input(text=short["plain"], prompt_name=name) for name in prompts if prompts[name]}
    if host.settings.pairs:
        seconds = short if needs_pair else {"accents": short["accents"]}
        seconds |= limit_texts(tokenizer, lambda text: len(tokenizer.encode(PHRASES[0], text)), host.limit)
        inputs |= {f"a pair, {name}": Input(text=PHRASES[0], pair=text) for name, text in seconds.items()}
        inputs["two long texts"] = Input(text=seconds["over the limit"], pair=seconds["at the limit"])
    return inputs
