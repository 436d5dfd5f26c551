"""Implements `edgekiln run`, which gives a release an input, or a file of them, and prints each result."""

import argparse
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from edgekiln.commands.releases import prepare_runtime, release_folder
from edgekiln.errors import KilnError
from edgekiln.host import load
from edgekiln.host.vectors import Input
from edgekiln.release.clients import kotlin
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.media import FILE_FIELDS, read_clips, read_images, read_questions
from edgekiln.tasks.samples.rows import has_field, unread_fields
from edgekiln.tasks.samples.texts import read_pairs

# What to say if a host takes none of an option's names.
_OPTIONS = {
    "writes no text. Leave out --max-new-tokens.": ("max_new_tokens",),
    "takes no second text. Leave out --pair.": ("pair", "context"),
    "has no prompts. Leave out --prompt-name.": ("prompt_name",),
    "finds no boxes. Leave out --threshold.": ("threshold",),
    "takes no labels. Leave out --label.": ("labels",),
    "has no languages. Leave out --language.": ("language",),
    "draws no tokens. Leave out --temperature.": ("temperature",),
    "draws no tokens. Leave out --top-k.": ("top_k",),
    "draws no tokens. Leave out --top-p.": ("top_p",),
    "draws no tokens. Leave out --seed.": ("seed",),
}


def run(options: argparse.Namespace) -> None:
    folder = release_folder(options.release)
    if options.client:
        return _run_in_kotlin(options, folder)
    prepare_runtime(folder)
    host = load(folder, options.graph, trust_code=options.trust_code)
    if options.save:
        _save(options, host)
    if options.inputs:
        return _run_each(options, host)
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
    print(as_json(_printed(host, host.answer(text, **given))))


def _save(options: argparse.Namespace, host: Any) -> None:
    if options.inputs or not hasattr(host, "draw"):
        raise KilnError("--save draws the boxes or the mask of one picture. Leave it out.")
    if options.save.exists() and Path(options.input).exists() and options.save.samefile(options.input):
        raise KilnError(f"{options.save}: is the input. Give --save another name.")
    try:
        host.draw(options.input, **_arguments(options, host.draw)).save(options.save)
    except ValueError as error:
        raise KilnError(f"{options.save}: is no picture's name. End it in .png or .jpg.") from error


def _run_each(options: argparse.Namespace, host: Any) -> None:
    if options.system is not None:
        raise KilnError("--system is for a single input. Leave it out.")
    for sample, given in _inputs_in(options.inputs):
        own = argparse.Namespace(**vars(options) | {"pair": sample.pair or options.pair})
        try:
            answer = host.answer(given, **_arguments(own, host.answer))
        except KilnError as error:
            raise KilnError(f"{sample.place}: {error}") from error
        line = {"sample": sample.name, "input": given} | _printed(host, answer)
        print(json.dumps(line, ensure_ascii=sys.stdout.encoding != "utf-8"), flush=True)


def _run_in_kotlin(options: argparse.Namespace, folder: Path) -> None:
    _arguments(options, lambda pair, prompt_name, threshold, labels: None)
    if options.system is not None or options.save:
        raise KilnError("The Kotlin library takes no messages, and draws nothing. Leave out --system and --save.")
    samples = _inputs_in(options.inputs) if options.inputs else []
    texts = [(text, sample.pair) for sample, text in samples]
    if not options.inputs:
        texts = [(sys.stdin.read().strip() if options.input == "-" else options.input, None)]
    given = {"prompt_name": options.prompt_name, "options": options.labels or [], "threshold": options.threshold}
    inputs = [Input(text=text, pair=pair or options.pair, **given) for text, pair in texts]
    answers = kotlin.answers(folder, options.graph, inputs)
    asked: Sequence[tuple[Sample | None, str]] = samples or [(None, "")]
    for sample, text in asked:
        try:
            line = {"executed_by": kotlin.EXECUTED_BY} | next(answers)
        except KilnError as error:
            raise KilnError(f"{sample.place}: {error}" if sample else str(error)) from error
        named = {"sample": sample.name, "input": text} if sample else {}
        print(json.dumps(named | line, ensure_ascii=sys.stdout.encoding != "utf-8"))


def _inputs_in(path: Path) -> list[tuple[Sample, str]]:
    """Reads a file or a folder as the samples are read. Labels and other fields are passed over."""
    if not path.exists():
        raise KilnError(f"{path}: does not exist. Check --inputs.")
    if has_field(path, "text") and "options" in unread_fields(path, ["text"]):
        questions = read_questions(path, ["*"])
        asked = (
            {"images": list(map(str, each.files)), "text": each.text, "options": each.options} for each in questions
        )
        return list(zip(questions, map(json.dumps, asked), strict=True))
    if path.is_dir() or any(has_field(path, field) for field in FILE_FIELDS):
        has_audio = any(has_field(path, field) for field in ("audio", "audio_filepath"))
        samples = (read_clips if has_audio else read_images)(path, ["*"])
        return [(sample, str(sample.audio or sample.files[0])) for sample in samples]
    return [(sample, sample.text) for sample in read_pairs(path, ["*"])]


def _printed(host: Any, answer: Any) -> dict[str, Any]:
    return {"executed_by": host.executed_by} | ({"text": answer} if isinstance(answer, str) else answer)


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
