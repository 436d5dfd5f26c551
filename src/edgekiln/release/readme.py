"""Writes a release's README.md, which tells an app's developer what to call, and with what."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from pkgutil import resolve_name

from tokenizers import Tokenizer

from edgekiln.host.files import HOST_FILE, TOKENIZER
from edgekiln.host.generation.settings import DecoderFile
from edgekiln.host.hosts import host_class
from edgekiln.host.release.manifest import README, ShippedGraph
from edgekiln.host.text.runtime_tokenizer import RuntimeSpelling
from edgekiln.host.vectors import VECTORS
from edgekiln.release.clients.usage import with_client

WRITTEN_BY_US = "<!-- edgekiln wrote this file. -->"


def write_readme(
    folder: Path,
    release: str,
    executed_by: str,
    graphs: Mapping[str, ShippedGraph],
    snippet: str | None,
    client: str | None,
) -> None:
    """`snippet` is the target's module:function, and `client` the language of the library that opens its releases."""
    lines = [
        WRITTEN_BY_US,
        f"# {release}",
        "",
        f"This release passed its gate, run by {executed_by}. `parity.json` has the figures.",
        "`golden/` has one recorded call of each function.",
    ]
    if (folder / VECTORS).exists():
        lines.append(f"`{VECTORS}` has raw inputs with their prepared forms and answers, to test an app's code on.")
    for name, graph in graphs.items():
        files, host = folder / graph.host, host_class(folder / graph.host)
        lines += [
            "",
            f"## {name}",
            "",
            f"`{graph.artifact}` is in {graph.recipe}. Its host files are in `{graph.host}/`.",
        ]
        lines += [f"It needs {oldest} or later."] if (oldest := graph.needs.get("oldest_runtime")) else []
        if client and (call := host.client_calls(files).get(client)):
            lines += ["", with_client(client, release, name if len(graphs) > 1 else None, call)]
            lines += ["", "### Without the library"]
        lines += [*_steps(files, graph), "", *_table(graph)]
        code = host.engine_code(files, graph, graphs.get(graph.encoder or ""))
        code = code or (snippet and resolve_name(snippet)(graph))
        lines += ["", code] if code else []
    (folder / README).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _steps(folder: Path, graph: ShippedGraph) -> Iterator[str]:
    host, (first, *others) = host_class(folder), graph.functions
    signature = graph.functions[first]
    steps = [*host.instructions(folder, graph), *(_for_runtime(folder) if signature.cache_length else ())]
    yield from ["", *(f"{number}. {step}" for number, step in enumerate(steps, 1)), ""]
    if others:
        yield f"Call the smallest of {', '.join(graph.functions)} that fits. The shapes here are those of {first}."
    for axis, most in signature.tried.items():
        yield f"The gate tried inputs of up to {most} in {axis}. Give it none that is longer."
    inputs = signature.inputs if not signature.cache_length else {}
    yield from (f"- `{name}` is {text}." for name, text in host.input_meanings.items() if name in inputs)


def _for_runtime(host: Path) -> Iterator[str]:
    settings, spelling = DecoderFile.load(host / HOST_FILE), RuntimeSpelling((host / TOKENIZER).read_text("utf-8"))
    if settings.is_dated:
        yield "The chat template writes the date, so apply it to each prompt. `prefix` goes inside the message."
    if spelling.needs_nfc:
        yield "Bring each text into Unicode's form NFC first, as `java.text.Normalizer` does. The runtime does not."
    prompt = spelling.composed(f"{settings.prefix}a")
    if opening := spelling.text(prompt, add_special_tokens=settings.add_special_tokens).removesuffix(prompt):
        yield f"The runtime adds nothing to a text, so start one that you frame yourself with `{json.dumps(opening)}`."
    stops = list(map(Tokenizer.from_file(str(host / TOKENIZER)).id_to_token, settings.end_ids))
    yield f"The stop tokens are `{json.dumps(stops)}`. Leave them out of the answer, and take any space off its start."


def _table(graph: ShippedGraph) -> Iterator[str]:
    signature = next(iter(graph.functions.values()))
    if signature.cache_length:  # The runtime makes the calls, and the signature is only how edgekiln drives it.
        return
    yield from ("| | Name | Type | Shape (-1 varies) |", "|---|---|---|---|")
    for side, tensors in (("Input", signature.inputs), ("Output", signature.outputs)):
        yield from (f"| {side} | `{name}` | {kind.dtype} | {kind.shape} |" for name, kind in tensors.items())
