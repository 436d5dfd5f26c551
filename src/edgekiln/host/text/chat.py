"""Turns messages into a prompt, by the model's chat template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from edgekiln.errors import KilnError, first_line
from edgekiln.host.text import clock

Messages = Sequence[Mapping[str, Any]]


class ChatTemplate:
    """It has the names that transformers gives a template, and runs in Jinja's sandbox."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: clock.now().strftime(form)}
        self._template, self._names = jinja.from_string(source), {"tools": None, "documents": None, **special_tokens}

    def render(self, messages: Messages) -> str:
        if not isinstance(messages, Sequence) or not messages or not all(map(_is_message, messages)):
            raise KilnError('Give a text, or a list of messages such as {"role": "user", "content": "Hello"}.')
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, **self._names)
        except (TemplateError, TypeError) as error:
            raise KilnError(
                f"The chat template refuses these messages ({first_line(error)}). Check their roles and their order."
            ) from error


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and "role" in message and ("content" in message or "tool_calls" in message)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's part for training, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
