"""Lists the tensors that a model has, and maps the names in a checkpoint onto them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from edgekiln.documents import Document

# Path segments that DDP, torch.compile, FSDP and activation checkpointing insert.
WRAPPERS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_MAX_PREFIX = 5


class StockClass(BaseModel):
    """A transformers class that changes more than names when it loads a checkpoint."""

    name: str
    config: dict[str, Any]  # It includes the version of transformers.


class Variant(BaseModel):
    """Describes one module that checkpoints may have been saved from."""

    shapes: dict[str, list[int]]
    ties: dict[str, str] = {}  # A name, to the first name of the same tensor.
    separable: list[str] = []  # Tied names that transformers unties if a checkpoint gives them other values.
    stock_class: StockClass | None = None
    buffers: list[str] = []
    recomputed: list[str] = []  # Buffers that the module makes itself, but older code saved.


class Layout(Document):
    variants: list[Variant]
    base_prefix: str = ""  # Where a model with a head keeps its backbone.
    renames: list[tuple[str, str]] = []  # Older names, as regex and replacement.


@dataclass(frozen=True)
class Match:
    variant: Variant
    found: dict[str, str]  # The model's name, to the checkpoint's.
    extra: list[str]

    @property
    def missing(self) -> list[str]:
        present = {self.variant.ties.get(name, name) for name in self.found}
        return [name for name in self.variant.shapes if name not in present and name not in self.variant.ties]


def matches(names: Iterable[str], layout: Layout) -> list[Match]:
    """Gives each way of reading the names, by variant and leading prefix, that finds at least one tensor."""
    listed = list(names)
    prefixes = {".".join([*name.split(".")[:depth], ""]) for name in listed for depth in range(_MAX_PREFIX)}
    roots = {unwrapped(name).partition(".")[0] for variant in layout.variants for name in variant.shapes}
    found = []
    for prefix in sorted(prefixes, key=lambda prefix: (len(prefix), prefix)):
        rests = {name: name.removeprefix(prefix) for name in listed if name.startswith(prefix)}
        # Shortcut: nearly all prefixes end in the middle of the model.
        if prefix and not any(unwrapped(rest).partition(".")[0] in roots for rest in rests.values()):
            continue
        found += [_match(listed, rests, variant, layout) for variant in layout.variants]
    return [match for match in found if match.found]


def _match(names: list[str], rests: dict[str, str], variant: Variant, layout: Layout) -> Match:
    by_bare = defaultdict(list)
    for name in (*variant.shapes, *variant.recomputed):
        by_bare[unwrapped(name)].append(name)
    found: dict[str, str] = {}
    for saved, rest in rests.items():
        if unwrapped(rest) not in by_bare:
            for pattern, replacement in layout.renames:
                rest = re.sub(pattern, replacement, rest)
        # The longest, so that a real child called `module` is kept.
        fitting = [name for name in by_bare.get(unwrapped(rest), ()) if _is_wrapped(rest, name)]
        if fitting:
            found.setdefault(max(fitting, key=len), saved)
    used = set(found.values())
    kept = {name: saved for name, saved in found.items() if name in variant.shapes}
    return Match(variant, kept, [name for name in names if name not in used])


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def _is_wrapped(saved: str, name: str) -> bool:
    parts = iter(saved.split("."))
    return all(part in parts for part in name.split("."))
