"""Writes a release's README.md, which tells an app's developer what to call, and with what."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from pkgutil import resolve_name

from edgekiln.host.files import HOST_FILE, TOKENIZER
from edgekiln.host.generation.settings import DecoderFile
from edgekiln.host.hosts import host_class
from edgekiln.host.release.manifest import README, ShippedGraph
from edgekiln.host.text.runtime_tokenizer import RuntimeSpelling

WRITTEN_BY_US = "<!-- edgekiln wrote this file. -->"


def write_readme(
    folder: Path, release: str, executed_by: str, graphs: Mapping[str, ShippedGraph], snippet: str | None
) -> None:
    lines = [
        WRITTEN_BY_US,
        f"# {release}",
        "",
        f"This release passed its gate, run by {executed_by}. `parity.json` has the figures.",
        "To test an app's code, give it the arrays under `golden/` and compare its outputs with those there.",
        "The code below is written from the artifacts' signatures, and has not been compiled.",
    ]
    for name, graph in graphs.items():
        lines += [
            "",
            f"## {name}",
            "",
            f"`{graph.artifact}` is in {graph.recipe}. Its host files are in `{graph.host}/`.",
        ]
        lines += [*_preparation(folder / graph.host, graph), "", *_table(graph)]
        lines += ["", resolve_name(snippet)(graph)] if snippet else []
    (folder / README).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _preparation(folder: Path, graph: ShippedGraph) -> Iterator[str]:
    host, (first, *others) = host_class(folder), graph.functions
    signature = graph.functions[first]
    if others:
        yield f"Call the smallest of {', '.join(graph.functions)} that fits. The shapes here are those of {first}."
    for axis, most in signature.tried.items():
        yield f"The gate tried inputs of up to {most} in {axis}. Give it none that is longer."
    if signature.cache_length:
        yield from _for_runtime(folder)
    yield from host.instructions(folder)
    if meanings := [f"- `{name}` is {text}." for name, text in host.input_meanings.items() if name in signature.inputs]:
        yield from ["", *meanings]


def _for_runtime(host: Path) -> Iterator[str]:
    settings, spelling = DecoderFile.load(host / HOST_FILE), RuntimeSpelling((host / TOKENIZER).read_text("utf-8"))
    if settings.is_dated:
        yield "The chat template writes the date, so apply it to each prompt. `prefix` goes inside the message."
    if spelling.needs_nfc:
        yield "Bring each text into Unicode's form NFC first, as `java.text.Normalizer` does. The runtime does not."
    prompt = spelling.composed(f"{settings.prefix}a")
    if opening := spelling.text(prompt, add_special_tokens=settings.add_special_tokens).removesuffix(prompt):
        yield f"The runtime adds nothing to a text, so start one that you frame yourself with `{json.dumps(opening)}`."
    yield "Take any space off the start of the answer."


def _table(graph: ShippedGraph) -> Iterator[str]:
    signature = next(iter(graph.functions.values()))
    yield from ("| | Name | Type | Shape (-1 varies) |", "|---|---|---|---|")
    for side, tensors in (("Input", signature.inputs), ("Output", signature.outputs)):
        yield from (f"| {side} | `{name}` | {kind.dtype} | {kind.shape} |" for name, kind in tensors.items())
