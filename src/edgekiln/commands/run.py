"""Implements `edgekiln run`, which gives a release one input and prints the result."""

import argparse
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from edgekiln.commands.releases import prepare_runtime, release_folder
from edgekiln.errors import KilnError
from edgekiln.host import load

# What to say if a host takes none of an option's names.
_OPTIONS = {
    "writes no text. Leave out --max-new-tokens.": ("max_new_tokens",),
    "takes no second text. Leave out --pair.": ("pair", "context"),
    "has no prompts. Leave out --prompt-name.": ("prompt_name",),
    "has no languages. Leave out --language.": ("language",),
    "draws no tokens. Leave out --temperature.": ("temperature",),
    "draws no tokens. Leave out --top-k.": ("top_k",),
    "draws no tokens. Leave out --top-p.": ("top_p",),
    "draws no tokens. Leave out --seed.": ("seed",),
}


def run(options: argparse.Namespace) -> None:
    folder = release_folder(options.release)
    prepare_runtime(folder)
    host = load(folder, options.graph, trust_code=options.trust_code)
    streams = hasattr(host, "stream") and not host.settings.own_class
    given = _arguments(options, host.stream if streams else host.answer)
    text = sys.stdin.read().strip() if options.input == "-" else options.input
    if options.system is not None:
        if not streams:
            raise KilnError(f"{options.release}: takes no messages. Leave out --system.")
        text = [{"role": "system", "content": options.system}, {"role": "user", "content": text}]
    as_json = partial(json.dumps, ensure_ascii=sys.stdout.encoding != "utf-8")
    if streams:
        return _show(host.stream(text, **given), host.executed_by, as_json)
    answer = host.answer(text, **given)
    print(as_json({"executed_by": host.executed_by} | ({"text": answer} if isinstance(answer, str) else answer)))


def _arguments(options: argparse.Namespace, method: Callable[..., Any]) -> dict[str, object]:
    given, takes = {}, inspect.signature(method).parameters
    for refusal, names in _OPTIONS.items():
        if (value := getattr(options, names[0])) is not None:
            if (name := next((name for name in names if name in takes), None)) is None:
                raise KilnError(f"{options.release}: {refusal}")
            given[name] = value
    return given


def _show(pieces: Iterator[str], executed_by: str, as_json: Callable[[object], str]) -> None:
    """A terminal gets the bare text. A program gets one JSON object, whose string grows."""
    first, is_bare = next(pieces, ""), sys.stdout.isatty()  # An input that is refused prints nothing.
    start, end = ("", "") if is_bare else (as_json({"executed_by": executed_by, "text": ""})[:-2], '"}')
    print(start, end="")
    try:
        for piece in chain([first], pieces):
            shown = "".join(c for c in piece if c.isprintable() or c.isspace() or c > "\x9f")  # No terminal escapes.
            print(shown if is_bare else as_json(piece)[1:-1], end="", flush=True)
    finally:
        print(end)
