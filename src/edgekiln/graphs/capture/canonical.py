"""Gives an operator that torch spells in several ways one spelling."""

from typing import Any

from edgekiln.graphs.graph import DType, Ref, Type

PLACEMENT = frozenset({"device", "layout", "memory_format", "pin_memory", "non_blocking"})
SHAPE_ONLY = frozenset(
    {"new_empty", "new_full", "new_ones", "new_zeros", "empty_like", "full_like", "ones_like", "zeros_like"}
    | {"is_same_size", "result_type"}
)
_COPIES = frozenset({"alias", "clone", "contiguous", "detach", "lift_fresh"})
_CASTS = frozenset({"to", "_to_copy", "type_as"})
_RESHAPES = frozenset({"view", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten"})
SPELLINGS = _COPIES | _CASTS | _RESHAPES | {"expand_as", "mT", "unsafe_chunk", "unsafe_split"}


def canonical(
    op: str, args: list[Any], kwargs: dict[str, Any], result: Type, types: dict[str, Type]
) -> Ref | tuple[str, list[Any], dict[str, Any]]:
    """Gives the operator to record, or its input if it changes nothing."""
    name, _, overload = op.partition(".")
    name = name if name.startswith("__") else name.removesuffix("_")  # Such as unsqueeze_.
    if name in _COPIES or (name.endswith("dropout") and not (args[2] and args[1])):
        return args[0]
    if name in _CASTS:
        same = types[args[0].name].dtype == result.dtype
        return args[0] if same else ("to.dtype", [args[0], DType(result.dtype)], {})
    if name in _RESHAPES and overload != "dtype":
        return "reshape.default", [args[0], list(result.shape)], {}
    if name == "cat" and any(0 in types[part.name].shape for part in args[0]):  # As a new cache starts out.
        parts = [part for part in args[0] if 0 not in types[part.name].shape]
        return parts[0] if len(parts) == 1 else ("cat.default", [parts, *args[1:]], kwargs)
    if name in ("unsafe_chunk", "unsafe_split"):  # Unsafe only for gradients.
        return f"{name.removeprefix('unsafe_')}.{overload}", args, kwargs
    if name == "mT":
        return "transpose.int", [args[0], -2, -1], {}
    if name == "expand_as":
        return "expand.default", [args[0], list(result.shape)], {}
    if name in ("softmax", "log_softmax") and types[args[0].name].dtype == result.dtype:
        return f"{name}.int", args[:2], {}
    return f"{name}.{overload}", args, kwargs
