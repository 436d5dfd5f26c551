"""Works out how long an output is for each input length, so that a host can cut the padding off exactly.

Strides, windows and upsampling all give a staircase with even steps. Two of its edges define it.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import nn

from edgekiln.errors import KilnError
from edgekiln.host.tensors import Growth

Run = Callable[[nn.Module, int, int], Mapping[str, torch.Tensor]]  # Takes a size, and how much padding follows.
Shapes = Mapping[str, Sequence[int]]


def growths(
    shapes_at: Callable[[int], Shapes], longest: int, unit: int, along: str = "length"
) -> dict[str, list[Growth]]:
    """Finds how each output's axes follow the length. `shapes_at` raises for a length that the model does not take."""
    seen: dict[int, Shapes | None] = {longest: (top := shapes_at(longest))}

    def size_at(name: str, axis: int, length: int) -> int | None:
        if length not in seen:
            try:
                seen[length] = shapes_at(length)
            except KilnError:
                seen[length] = None
        shapes = seen[length]
        return shapes[name][axis] if shapes and len(shapes[name]) == len(top[name]) else None

    found: dict[str, list[Growth]] = {name: [] for name in top}
    for name, axis in ((name, axis) for name, shape in top.items() for axis in range(len(shape))):
        size = partial(size_at, name, axis)
        since = _first_alike(size, longest, unit)
        if since <= unit or (before := size(since - unit)) is None:
            continue
        stride = max(since - _first_alike(size, since - unit, unit), longest + unit - since)
        step = top[name][axis] - before
        growth = Growth(axis=axis, size=top[name][axis], since=since, stride=stride, step=step, along=along)
        if any(size(length) not in (None, growth.at(length)) for length in (*seen, -(-longest // unit // 2) * unit)):
            raise KilnError(
                f"The output {name} does not grow with the length in even steps, so its padding cannot be cut off. "
                "Set `length_unit` to a length at which it does, or use a graph without `buckets`."
            )
        found[name].append(growth)
    return found


@torch.no_grad()
def ignores_padding(build: Callable[[], nn.Module], run: Run, size: int, unit: int) -> bool:
    """Says whether each output begins the same when the inputs are padded.

    It tries seeded weights, none of them zero.
    """
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = build().eval()
        for parameter in model.parameters():
            parameter.normal_(0, parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.5)
    try:
        # Two sizes, as a stride may step over the last rows of one.
        pairs = [(run(model, each, 0), run(model, each, 8 * unit)) for each in (size, size + unit)]
    except KilnError:
        return False
    return all(
        torch.allclose(
            x.float(), padded[name][tuple(map(slice, x.shape))].float(), 1e-4, 1e-5 * float(x.float().abs().max())
        )
        for plain, padded in pairs
        for name, x in plain.items()
    )


def _first_alike(size: Callable[[int], int | None], length: int, unit: int) -> int:
    """Gives the shortest length that gives the same size. It is usually near, so the search doubles its way there."""
    reach = unit
    while reach < length and size(length - reach) == size(length):
        reach *= 2
    lengths = range(max(length - reach, 0) + unit, length + 1, unit)
    return lengths[bisect_left(lengths, True, key=lambda each: size(each) == size(length))]
