"""Writes a release's README.md, which tells an app's developer what to call, and with what."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from pkgutil import resolve_name

from edgekiln.host.files import HOST_FILE, POOLED, TOKENIZER, TYPES, AnyHostFile, DecoderFile, ImageFile
from edgekiln.host.manifest import README, ShippedGraph
from edgekiln.host.tokenizing import RuntimeForm

MARK = "<!-- edgekiln wrote this file. -->"

_FILTERS = ("nearest", "Lanczos", "bilinear", "bicubic", "box", "Hamming")  # By Pillow's numbers.
_TOKENS = {
    "input_ids": "the ids from `tokenizer.json`, padded on the right",
    "attention_mask": "1 on tokens and 0 on padding",
    "x": "each token's row of `embeddings.npy`",
    "kmask": "0 on tokens and -10000 on padding",
    TYPES: "the type ids from the tokenizer, which tell two texts apart",
    POOLED: "1 on the text's tokens, and 0 on the prompt's and on padding",
}
_STEPS = {
    "last": "1 on the last real token",
    "mask": "0 on the cache's filled slots and -10000 on the others",
    "keys": "the cache, into whose next slots each call's `new_keys` go",
    "values": "likewise, with `new_values`",
    "keys_0": "one layer's cache, which ends at the last slot: shift it left and append the call's `new_keys_0`",
    "filled": "1 on the cache's filled slots. Each input with an output `new_{name}` starts as zeros",
    "state_0_0": "a recurrent state, which each call's `new_state_0_0` replaces",
    "mel": "Whisper's log-mel features, with the filters of `mel_filters.npy`",
}


def write_readme(
    folder: Path, release: str, executed_by: str, graphs: Mapping[str, ShippedGraph], snippet: str | None
) -> None:
    lines = [
        MARK,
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


def _preparation(host: Path, graph: ShippedGraph) -> Iterator[str]:
    kind, (first, *others) = AnyHostFile.load(host / HOST_FILE).host, graph.functions
    if others:
        yield f"Call the smallest of {', '.join(graph.functions)} that fits. The shapes here are those of {first}."
    for axis, most in graph.functions[first].tried.items():
        yield f"The gate tried inputs of up to {most} in {axis}. Give it none that is longer."
    if graph.functions[first].cache_length:
        yield from _for_runtime(host)
    if kind == "image":
        image = ImageFile.load(host / HOST_FILE)
        side = image.resize
        size = (
            f"a shorter side of {side}" if isinstance(side, int) else f"a height of {side[0]} and a width of {side[1]}"
        )
        yield f"Turn the picture upright, resize it to {size} ({_FILTERS[image.resample]}), and cut out its centre."
        yield "`image` is RGB from 0 to 255: the artifact normalises it. A classifier's labels are in `host.json`."
    if kind == "sentence-embedding":
        yield "Put the prompt from `host.json` in front of a text, if it names one, and cut it to `max_tokens`."
    if kind in ("whisper", "ctc") and (host / "tokens.txt").exists():
        yield "sherpa-onnx takes this release as it is, with `tokens.txt`."
    if kind != "tensors":
        meanings = {name: text for name, text in (_TOKENS | _STEPS).items() if name in graph.functions[first].inputs}
        listed = [f"- `{name}` is {text}." for name, text in meanings.items() if (name, kind) != ("x", "ctc")]
        yield from ["", *listed] if listed else ()


def _for_runtime(host: Path) -> Iterator[str]:
    settings, form = DecoderFile.load(host / HOST_FILE), RuntimeForm((host / TOKENIZER).read_text("utf-8"))
    if settings.is_dated:
        yield "The chat template writes the date, so apply it to each prompt. `prefix` goes inside the message."
    if form.needs_nfc:
        yield "Bring each text into Unicode's form NFC first, as `java.text.Normalizer` does. The runtime does not."
    prompt = form.composed(f"{settings.prefix}a")
    if opening := form.text(prompt, add_special_tokens=settings.add_special_tokens).removesuffix(prompt):
        yield f"The runtime adds nothing to a text, so start one that you frame yourself with `{json.dumps(opening)}`."
    yield "Take any space off the start of the answer."


def _table(graph: ShippedGraph) -> Iterator[str]:
    signature = next(iter(graph.functions.values()))
    yield from ("| | Name | Type | Shape (-1 varies) |", "|---|---|---|---|")
    for side, tensors in (("Input", signature.inputs), ("Output", signature.outputs)):
        yield from (f"| {side} | `{name}` | {kind.dtype} | {kind.shape} |" for name, kind in tensors.items())
