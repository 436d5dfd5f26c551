"""Describes what an app relies on in a release, and says how that differs between two versions."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import BaseModel

from edgekiln.documents import read_json
from edgekiln.errors import some
from edgekiln.host.files import HOST_FILE, TOKENIZER, TOKENS
from edgekiln.host.runner import DYNAMIC, Signature, TensorType


class Interface(BaseModel):
    host: str
    labels: list[str] | None
    tokenizer: str | None  # A hash of its content.
    function: str  # The one for the longest input. An app picks among the others by the manifest.
    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    limits: dict[str, int]  # The longest input on each axis that has a limit.

    @classmethod
    def of(cls, functions: Mapping[str, Signature], host: Path) -> "Interface":
        settings = read_json(host / HOST_FILE)
        name = max(functions, key=lambda name: math.prod(_bucket(name)))
        signature = functions[name]
        limits = {f"axis {axis}" if axis else "length": size for axis, size in enumerate(_bucket(name))}
        limits |= signature.tried
        if caps := [size for size in (signature.max_length, settings.get("max_tokens")) if size]:
            limits["length"] = min(limits.get("length", caps[0]), *caps)
        if signature.cache_length:  # Its `max_length` is only that of one call.
            limits = {"length": signature.cache_length}
        return cls(
            host=settings["host"],
            labels=settings.get("labels"),
            tokenizer=_tokenizer_hash(host),
            function=name,
            inputs=signature.inputs,
            outputs=signature.outputs,
            limits=limits,
        )


def changes(before: Interface, now: Interface) -> Iterator[str]:
    """Names each difference that could break an app. Other buckets and a higher limit cannot."""
    if before.host != now.host:
        yield f"it is read as {now.host}, and was as {before.host}"
    if before.labels != now.labels:
        old, new = before.labels or [], now.labels or []
        if sorted(old) == sorted(new):
            yield f"its labels are in another order: {some(new)}, and were {some(old)}"
        else:
            moved = [index for index, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]]
            start = moved[0] if moved and len(old) == len(new) > 6 else 0
            yield f"its {len(new)} labels are {some(new[start:], 6)}, and were {len(old)}: {some(old[start:], 6)}"
    if before.tokenizer != now.tokenizer:
        yield "its tokenizer is another"
    for side, old_types, new_types in (("input", before.inputs, now.inputs), ("output", before.outputs, now.outputs)):
        for name in old_types | new_types:
            was, has = old_types.get(name), new_types.get(name)
            if was and not has:
                yield f"its {side} {name} is gone"
            elif has and not was and side == "input":
                yield f"it has a new input, {name}"
            elif was and has and not _is_alike(was, has, before.function, now.function):
                yield f"its {side} {name} is {has.dtype} {has.shape}, and was {was.dtype} {was.shape}"
    for axis, size in now.limits.items():
        if size < before.limits.get(axis, math.inf):
            yield f"its limit on {axis} is {size}, and was {before.limits.get(axis, 'none')}"


def _is_alike(was: TensorType, has: TensorType, old_function: str, new_function: str) -> bool:
    def follows_the_bucket(old: int, new: int) -> bool:
        """An axis may be as long as the bucket, longer by a constant, or a rounded share of it."""
        buckets = zip(_bucket(old_function), _bucket(new_function), strict=False)
        return any(a != b and (new - old == b - a or abs(new - old * b / a) <= max(b / a, 1)) for a, b in buckets)

    if (was.dtype, len(was.shape)) != (has.dtype, len(has.shape)):
        return False
    return all(old == new or follows_the_bucket(old, new) for old, new in zip(was.shape, has.shape, strict=True))


def _bucket(function: str) -> list[int]:
    return [] if function == DYNAMIC else [int(size) for size in function.removeprefix("L").split("x")]


def _tokenizer_hash(host: Path) -> str | None:
    """Another version of the library may lay the same tokenizer out otherwise."""
    content = json.dumps(read_json(host / TOKENIZER), sort_keys=True).encode() if (host / TOKENIZER).exists() else b""
    content += (host / TOKENS).read_bytes() if (host / TOKENS).exists() else b""
    return hashlib.sha256(content).hexdigest()[:12] if content else None
