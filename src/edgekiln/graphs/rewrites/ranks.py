"""Folds tensors of more than five axes, which Core ML forbids, into ones with fewer.

Such a value is held in any shape with the same order of elements. Each operator reshapes it to the few groups of axes
that it tells apart.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from edgekiln.graphs.graph import Graph, Node, Ref, leaves, map_leaves
from edgekiln.graphs.rewrites.builder import Builder

MAX_RANK = 5
Shape = tuple[int, ...]


def fold_ranks(graph: Graph) -> Graph:
    if all(len(kind.shape) <= MAX_RANK for kind in graph.types.values()):
        return graph
    return _Folder(graph).run()


class _Folder:
    def __init__(self, graph: Graph) -> None:
        self.old, self.new = graph, Builder(graph)
        self.live = graph.depending_on(graph.inputs)
        self.held: dict[str, Ref] = {}

    def run(self) -> Graph:
        for node in self.old.nodes:
            self.new.module = node.module
            is_high = any(len(self.old.types[name].shape) > MAX_RANK for name in (*node.inputs, *node.outputs))
            if is_high and node.outputs[0] in self.live and (fold := _fold_for(node)):
                self.held |= dict(zip(node.outputs, leaves(fold(self, node, _named(node))), strict=True))
            else:
                self.new.keep(node, self._unfolded(node.inputs))
        return self.new.finish(self._unfolded(list(self.old.outputs.values())))

    def _unfolded(self, names: Sequence[str]) -> dict[str, Ref]:
        return {name: self.view(Ref(name), self.old.types[name].shape) for name in names if name in self.held}

    def shape(self, value: Ref) -> Shape:
        """Gives the value's shape as the model sees it."""
        return (self.old if value.name in self.old.types else self.new.graph).types[value.name].shape

    def view(self, value: Ref, shape: Sequence[int]) -> Ref:
        return self.new.reshape(self.held.get(value.name, value), tuple(shape))

    def apply(self, node: Node, arguments: dict[str, Any], shapes: Sequence[Shape]) -> list[Ref]:
        """Writes the node's own operator, with other arguments."""
        schema = _operator(node)._schema.arguments
        args = [arguments[each.name] for each in schema if not each.kwarg_only]
        kwargs = {name: arguments[name] for name in node.kwargs if name in {e.name for e in schema if e.kwarg_only}}
        return self.new.copy(replace(node, args=args, kwargs=kwargs), shapes)

    def same(self, node: Node, given: dict[str, Any]) -> Ref:
        return self.held.get(given["self"].name, given["self"])

    def permute(self, node: Node, given: dict[str, Any]) -> Ref:
        x, shape = given["self"], self.shape(given["self"])
        order = [axis % len(shape) for axis in given.get("dims", range(len(shape)))]
        if "dim0" in given:
            order[given["dim0"]], order[given["dim1"]] = order[given["dim1"]], order[given["dim0"]]
        runs = [[axis for _, axis in run] for _, run in groupby(enumerate(order), lambda pair: pair[1] - pair[0])]
        now = sorted(runs)

        def moved(groups: list[list[list[int]]], order: list[int]) -> Ref:
            sizes = [math.prod(shape[axis] for run in group for axis in run) for group in groups]
            return self.new.op(
                "permute.default", self.view(x, sizes), order, shape=tuple(sizes[i] for i in order), like=x
            )

        if len(runs) <= MAX_RANK:
            return moved([[run] for run in now], [now.index(run) for run in runs])
        for place, run in enumerate(runs):  # One at a time, past those that it must come before.
            if (index := now.index(run)) != place:
                x = moved([now[:place], now[place:index], [run], now[index + 1 :]], [0, 2, 1, 3])
                now.insert(place, now.pop(index))
        return x

    def spread(self, x: Ref, old: Shape, new: Shape) -> Ref:
        """Broadcasts, or repeats, one axis at a time."""
        old = (1,) * (len(new) - len(old)) + old
        for axis in (axis for axis in range(len(new)) if old[axis] != new[axis]):
            before, after = math.prod(new[:axis]), math.prod(old[axis:])
            shape = (before, new[axis] // old[axis], after)
            x = self.new.op("expand.default", self.view(x, (before, 1, after)), list(shape), shape=shape, like=x)
        return self.held.get(x.name, x)

    def expand(self, node: Node, given: dict[str, Any]) -> Ref:
        return self.spread(given["self"], self.shape(given["self"]), self.shape(Ref(node.outputs[0])))

    def elementwise(self, node: Node, given: dict[str, Any]) -> list[Ref]:
        whole = self.shape(Ref(node.outputs[0]))
        shapes = {
            name: (1,) * (len(whole) - len(self.shape(Ref(name)))) + self.shape(Ref(name)) for name in node.inputs
        }
        kinds = groupby(range(len(whole)), lambda axis: [shape[axis] == whole[axis] for shape in shapes.values()])
        runs = [list(run) for _, run in kinds]

        def grouped(shape: Shape) -> Shape:
            return tuple(math.prod(shape[axis] for axis in run) for run in runs)

        if len(runs) <= MAX_RANK:
            views = {name: self.view(Ref(name), grouped(shape)) for name, shape in shapes.items()}
        else:
            runs = [list(range(len(whole)))]
            views = {n: self.view(self.spread(Ref(n), shape, whole), grouped(whole)) for n, shape in shapes.items()}
        return self.apply(
            node, map_leaves(lambda x: views[x.name] if isinstance(x, Ref) else x, given), [grouped(whole)]
        )

    def along(self, node: Node, given: dict[str, Any]) -> list[Ref]:
        """An operator on one axis sees [all before, that axis, all after]."""
        is_stack, first = node.op.startswith("stack"), self.shape(Ref(node.inputs[0]))
        axis = given["dim"] % (len(first) + is_stack)
        before, after = math.prod(first[:axis]), math.prod(first[axis + (not is_stack) :])

        def around(shape: Shape, has_axis: bool) -> Shape:
            return (before, math.prod(shape) // (before * after), after) if has_axis else (before, after)

        def folded(x: Any) -> Any:
            is_alike = isinstance(x, Ref) and len(self.shape(x)) == len(first)
            return self.view(x, around(self.shape(x), not is_stack)) if is_alike else self.held.get(_name(x), x)

        shapes = [self.shape(Ref(name)) for name in node.outputs]
        arguments = map_leaves(folded, given) | {"dim": 1}
        return self.apply(node, arguments, [around(shape, len(shape) >= len(first)) for shape in shapes])

    def reduce(self, node: Node, given: dict[str, Any]) -> Ref:
        """Each of these gives the same if it is taken one run of axes after another."""
        x, shape = given["self"], list(self.shape(given["self"]))
        axes = {axis % len(shape) for axis in given["dim"] or range(len(shape))}
        for run in [list(run) for is_reduced, run in groupby(range(len(shape)), axes.__contains__) if is_reduced]:
            start, stop = run[0], run[-1] + 1
            before, size, after = math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])
            changes = {"self": self.view(x, (before, size, after)), "dim": [1], "keepdim": True}
            x, shape[start:stop] = self.apply(node, given | changes, [(before, 1, after)])[0], [1] * len(run)
        return x

    def trailing(self, node: Node, given: dict[str, Any]) -> list[Ref]:
        """An operator on the last few axes sees all others as one."""
        name, shape = next(iter(given)), self.shape(Ref(node.inputs[0]))
        count = len(given["pad"]) // 2 if "pad" in given else len(given.get("normalized_shape", [1]))
        rows, result = math.prod(shape[:-count]), self.shape(Ref(node.outputs[0]))
        others = map_leaves(lambda x: self._unfolded([_name(x)]).get(_name(x), x), given)
        x = self.view(given[name], (rows, *shape[-count:]))
        return self.apply(node, others | {name: x}, [(rows, *result[-count:])])

    def matmul(self, node: Node, given: dict[str, Any]) -> list[Ref]:
        *batch, rows, columns = self.shape(Ref(node.outputs[0]))
        if len(self.shape(given["other"])) <= 2:
            return self.trailing(node, given)

        def stacked(x: Ref) -> Ref:
            matrix = self.shape(x)[-2:]
            return self.view(self.spread(x, self.shape(x), (*batch, *matrix)), (math.prod(batch), *matrix))

        return self.apply(node, map_leaves(stacked, given), [(math.prod(batch), rows, columns)])


def _name(leaf: Any) -> str:
    return leaf.name if isinstance(leaf, Ref) else ""


def _operator(node: Node) -> Any:
    name, overload = node.op.split(".")
    return getattr(getattr(torch.ops.aten, name), overload)


def _named(node: Node) -> dict[str, Any]:
    given = {each.name: each.default_value for each in _operator(node)._schema.arguments}
    return given | dict(zip(given, node.args, strict=False)) | node.kwargs


def _fold_for(node: Node) -> Callable[[_Folder, Node, dict[str, Any]], Any] | None:
    name = node.op.partition(".")[0]
    if name in _FOLDS and (_FOLDS[name] is not _Folder.reduce or "dim" in _named(node)):
        return _FOLDS[name]
    return _Folder.elementwise if torch.Tag.pointwise in _operator(node).tags else None


_FOLDS: dict[str, Callable[[_Folder, Node, dict[str, Any]], Any]] = {
    name: fold
    for fold, names in {
        _Folder.same: "reshape squeeze unsqueeze",
        _Folder.permute: "permute transpose",
        _Folder.expand: "expand repeat",
        _Folder.elementwise: "gelu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid masked_fill relu6 to where",
        _Folder.along: "argmax argmin cat chunk cumsum index_select log_softmax select slice softmax split "
        "split_with_sizes stack topk unbind",
        _Folder.reduce: "amax amin logsumexp mean sum",
        _Folder.trailing: "constant_pad_nd layer_norm linear pad rms_norm",
        _Folder.matmul: "matmul",
    }.items()
    for name in names.split()
}
