"""Builds the prompt for a question about images, with the model's own processor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateError

from edgekiln.config.choice import Choice
from edgekiln.errors import KilnError, first_line
from edgekiln.host import clock
from edgekiln.host.images import Picture, read_image

Processed = dict[str, np.ndarray]  # Under the names that the stock model takes.


def prompt_text(processor: Any, settings: Choice, images: int, question: str, options: Sequence[str]) -> str:
    lines = "\n".join(f"{label}. {option}" for label, option in zip(settings.labels, options, strict=False))
    text = {"type": "text", "text": settings.template.format(question=question, options=lines)}
    messages = [{"role": role, "content": [{"type": "text", "text": said}]} for role, said in _earlier(settings)]
    messages.append({"role": "user", "content": [*[{"type": "image"}] * images, text]})
    # A model that reasons aloud would begin with that, and not with the label.
    direct = {"enable_thinking": False} if "enable_thinking" in str(processor.chat_template) else {}
    if unknown := [name for name in settings.template_options if name not in str(processor.chat_template)]:
        raise KilnError(f"The chat template has no switch '{unknown[0]}'. Remove it from `template_options`.")
    try:
        with clock.in_transformers():
            switches = direct | settings.template_options
            prompt = processor.apply_chat_template(messages, add_generation_prompt=True, **switches)
    except TemplateError as error:
        raise KilnError(
            f"The chat template refuses these turns ({first_line(error)}). Check `system` and `history`."
        ) from error
    return prompt + settings.answer_prefix


def _earlier(settings: Choice) -> list[tuple[str, str]]:
    system = [] if settings.system is None else [("system", settings.system)]
    return [*system, *((turn.role, turn.content) for turn in settings.history)]


def process(
    processor: Any, settings: Choice, images: Sequence[Picture], question: str, options: Sequence[str]
) -> Processed:
    if isinstance(options, str) or len(options) < 2 or not images:
        raise KilnError("A question needs an image and a list of two or more options.")
    if len(options) > len(settings.labels):
        raise KilnError(
            f"The question has {len(options)} options, and the readout has {len(settings.labels)} rows. "
            "Give fewer, or extend `choice.labels` or `choice.readout`."
        )
    added = processor.tokenizer.added_tokens_decoder.values()
    for control in (token.content for token in added if token.special):
        if any(control in text for text in (question, *options, *(said for _, said in _earlier(settings)))):
            raise KilnError(f"The text holds {control}, which the model would take for a control token. Reword it.")
    text = prompt_text(processor, settings, len(images), question, options)
    pictures = [read_image(image) for image in images]
    first = processor.tokenizer.bos_token
    try:
        given = processor(
            text=[text],
            images=[pictures],
            add_special_tokens=not (first and text.startswith(first)),
            return_tensors="np",
        )
    except ValueError as error:
        raise KilnError(f"The model's processor refuses an image ({first_line(error)}). Crop or scale it.") from error
    return {name: np.asarray(values) for name, values in given.items()}
