"""Spells out, for a release's README, how a text becomes an encoder's inputs."""

from typing import Any

from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import DYNAMIC


def most_tokens(settings: Any, graph: ShippedGraph) -> int | None:
    """`settings` is a text encoder's host.json."""
    if dynamic := graph.functions.get(DYNAMIC):
        limits = [dynamic.max_length, *dynamic.tried.values()]
    else:
        limits = [max(int(name.removeprefix("L")) for name in graph.functions)]
    return min(filter(None, [*limits, settings.max_tokens]), default=None)


def token_steps(settings: Any, graph: ShippedGraph, *, cuts: bool, too_long: str = "Refuse a longer one.") -> list[str]:
    special = "counts as plain characters" if settings.splits_special_tokens else "gets that token's id"
    steps = [f"Tokenize with `tokenizer.json`, and let it add no special tokens. One that is written out {special}."]
    for frame, what in zip(settings.frames, ("one text", "two texts"), strict=False):
        pieces = ", ".join({-1: "the first text", -2: "the second text"}.get(id, str(id)) for id, _ in frame)
        types = f" Their types are {', '.join(str(kind) for _, kind in frame)}." if any(k for _, k in frame) else ""
        steps.append(f"The ids of {what} are: {pieces}.{types}")
    if cuts:
        end = "start" if settings.truncation_side == "left" else "end"
        of_two = " Of two texts the longer gives way first, and at worst each keeps half." * settings.pairs
        too_long = f"Cut the text's own tokens from its {end} until it fits.{of_two}"
    if limit := most_tokens(settings, graph):
        steps.append(f"An input has 1 to {limit} ids in all. {too_long}")
    if DYNAMIC not in graph.functions:
        steps.append(f"Pad on the right with id {settings.pad_id}, to the length of the function.")
        steps += [f"Refuse a text that holds id {settings.unplaced_id}."] * (settings.unplaced_id is not None)
    return steps
