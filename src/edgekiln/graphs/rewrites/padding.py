"""Replaces what a model derives from `input_ids` and `attention_mask` with float arithmetic.

Models build masks and positions in many ways. Rather than match each, this runs that side of the
graph on several paddings and checks that a simple float rewrite gives the same values. What has none stays as it is.
"""

from dataclasses import dataclass

import numpy as np
import torch

from edgekiln.graphs.graph import DType, Graph, Node, Ref, Type
from edgekiln.graphs.masks import MASKED
from edgekiln.graphs.part import IDS, MASK, Tokens
from edgekiln.graphs.refusals import Unsupported
from edgekiln.graphs.replay import evaluate
from edgekiln.graphs.rewrites.builder import Builder

_HIDDEN_BELOW = MASKED / 2
_MOVES = frozenset({"expand", "reshape", "select", "slice", "unsqueeze"})
_ARITHMETIC = frozenset({"add", "div", "mul", "rsub", "sub"})
_SAME_ON_FLOATS = _MOVES | {"add", "clamp", "clamp_min", "mul", "rsub", "sub", "sum"}
_KEEP_IDS = "Set `embedding: graph`, so that the graph has the ids."


@dataclass(frozen=True)
class _Probe:
    tokens: int  # The rest is padding.
    values: dict[str, torch.Tensor]


def lift_padding(graph: Graph, tokens: Tokens, *, host_lookup: bool) -> Graph:
    """Inputs become `x` and `kmask`, or with the lookup kept in the graph, int32 ids and mask."""
    return _Lift(graph, tokens, host_lookup).run()


class _Lift:
    def __init__(self, graph: Graph, tokens: Tokens, host_lookup: bool) -> None:
        self.old, self.new, self.host_lookup = graph, Builder(graph), host_lookup
        self.length = graph.types[IDS].shape[1]
        self.table = next((value for value, name in graph.weights.items() if name == tokens.table), None)
        if self.table is None:
            raise Unsupported(f"the model never looks tokens up in {tokens.table}", "Check the task's embeddings().")
        self.others = [name for name in graph.inputs if name not in (IDS, MASK)]  # Such as token types.
        self.side = graph.depending_on([IDS, MASK]) - graph.depending_on([*graph.weights, *self.others])
        self.makers = {name: node for node in graph.nodes for name in node.outputs if name in self.side}
        self.by_token = self._decided_by_token(tokens.pad_id)
        self.probes = self._probes(tokens.pad_id, graph.types[self.table].shape[0])
        self.replaced: dict[str, Ref] = {}
        self.exact: dict[str, Ref] = {}  # In their own types, where `replaced` has them as floats.
        self.kmask = self._declare_inputs(graph.types[self.table].shape[1])
        # 1 on tokens and 0 on padding, exactly, also in fp16.
        self.keep = self.new.op("clamp.default", self.new.add(self.kmask, 1.0), 0.0, 1.0)

    def run(self) -> Graph:
        for node in self.old.nodes:
            if node.outputs[0] in self.side:
                continue
            self.new.module = node.module
            if node.op == "embedding.default" and node.args[1].name in self.side:
                self._lookup(node)
            else:
                self._keep(node)
        return self.new.finish(self.replaced)

    def _declare_inputs(self, width: int) -> Ref:
        new, shape = self.new, (1, 1, 1, self.length)
        if self.host_lookup:
            new.graph.inputs = ["x", "kmask", *self.others]
            new.graph.types |= {
                "x": Type("float32", (1, self.length, width)),
                "kmask": Type("float32", shape),
            }
            return Ref("kmask")
        new.graph.types |= dict.fromkeys((IDS, MASK), Type("int32", (1, self.length)))
        keep = new.reshape(new.op("to.dtype", Ref(MASK), DType("float32")), shape)
        return new.mul(new.sub(keep, 1.0), -MASKED)

    def _decided_by_token(self, pad_id: int) -> set[str]:
        """Gives the values that probes say nothing of: they show what padding does, but would miss a rule about one
        token.
        """
        ids, found = {IDS}, set()
        for node in self.old.nodes:
            if node.outputs[0] in self.side and ids.intersection(node.inputs):
                if node.op.partition(".")[0] in (*_MOVES, "to"):
                    ids.update(node.outputs)
                elif not (node.op in ("eq.Scalar", "ne.Scalar") and node.args[1] == pad_id):
                    if self.host_lookup:
                        raise Unsupported(f"{node.place} computes with the token ids", _KEEP_IDS)
                    found.update(node.outputs)
        return self.old.depending_on(found)

    def _probes(self, pad_id: int, vocabulary: int) -> list[_Probe]:
        """The first has no padding."""
        nodes = [node for node in self.old.nodes if node.outputs[0] in self.side]
        tables = {name: torch.from_numpy(table) for name, table in self.old.tables.items()}
        random, length = np.random.default_rng(0), self.length
        probes = []
        for count in (length, length, max(length - 1, 1), (length + 1) // 2, min(2, length), 1):
            mask = torch.arange(length)[None] < count
            ids = torch.from_numpy(random.choice(np.delete(np.arange(vocabulary), pad_id), (1, length)))
            inputs = {IDS: torch.where(mask, ids, pad_id), MASK: mask.long()}
            probes.append(_Probe(count, evaluate(nodes, tables | inputs, self.side)))
        return probes

    def _lookup(self, node: Node) -> None:
        table, index = node.args[:2]
        full = self.probes[0].values[index.name]
        shape = self.old.types[node.outputs[0]].shape
        if index.name in self.by_token:
            found = self.new.op(node.op, table, self._as_it_is(index.name, node), shape=shape)
        elif table.name == self.table and all(p.values[index.name].equal(p.values[IDS]) for p in self.probes):
            found = Ref("x") if self.host_lookup else self.new.op(node.op, table, Ref(IDS), shape=shape)
        elif full.shape[-1:] == (self.length,) and all(
            p.values[index.name][..., : p.tokens].equal(full[..., : p.tokens]) for p in self.probes
        ):
            # Positions that count real tokens: under right padding, the same whatever the text.
            found = self.new.op(node.op, table, self.new.table(full.numpy()), shape=shape)
        else:
            found = self.new.op(node.op, table, self._as_it_is(index.name, node), shape=shape)
        self.replaced[node.outputs[0]] = found

    def _keep(self, node: Node, *, on_floats: bool = False) -> None:
        on_floats |= node.op.partition(".")[0] in _ARITHMETIC | {"to"} and self.old.types[node.outputs[0]].is_float
        give = self._as_float if on_floats else self._as_it_is
        self.new.keep(node, self.replaced | {name: give(name, node) for name in node.inputs if name in self.side})

    def _as_float(self, name: str, user: Node) -> Ref:
        if name not in self.replaced:
            self.replaced[name] = self._simple_form(name) or self._computed(name, user)
        return self.replaced[name]

    def _simple_form(self, name: str) -> Ref | None:
        values = [probe.values[name].numpy().astype(np.float32) for probe in self.probes]
        return None if name in self.by_token else self._as_additive_mask(values) or self._as_switch(values)

    def _computed(self, name: str, user: Node) -> Ref:
        maker, kind = self.makers.get(name), self.old.types[name]
        is_same = maker and kind.dtype != "bool" and maker.op.partition(".")[0] in _SAME_ON_FLOATS
        if maker is None or not (kind.is_float or (is_same and name not in self.by_token)):
            return self.new.op("to.dtype", self._as_it_is(name, user), DType("float32"))
        # Arithmetic on the mask, such as the token count of a mean: it stays, on float inputs.
        self.new.graph.types[name] = Type("float32", kind.shape)
        if maker.op == "to.dtype":
            return self._as_float(maker.inputs[0], maker)
        self._keep(maker, on_floats=bool(is_same))
        return Ref(name)

    def _as_it_is(self, name: str, user: Node) -> Ref:
        kind = self.old.types[name]
        if kind.is_float:
            return self._as_float(name, user)
        if name == IDS and self.host_lookup:
            raise Unsupported(f"{user.place} reads the token ids", _KEEP_IDS)
        if name in self.exact:
            return self.exact[name]
        if source := Ref(IDS) if name == IDS else self._simple_form(name):
            self.exact[name] = self.new.op("to.dtype", source, DType(kind.dtype), dtype=kind.dtype)
        else:
            maker = self.makers[name]
            given = {each: self._as_it_is(each, maker) for each in maker.inputs if each in self.side}
            copied = maker.with_arguments(lambda x: given.get(x.name, x) if isinstance(x, Ref) else x)
            self.exact |= dict(zip(maker.outputs, self.new.copy(copied), strict=True))
        return self.exact[name]

    def _as_additive_mask(self, values: list[np.ndarray]) -> Ref | None:
        """Writes a mask as a band of the length plus `kmask`. Rows of padded queries are free: nothing reads them."""
        full, keys = values[0], np.arange(self.length)
        if full.shape[-1:] != (self.length,) or not (values[-1] <= _HIDDEN_BELOW).any():
            return None
        for probe, value in zip(self.probes, values, strict=True):
            rows = np.s_[..., : probe.tokens, :] if full.shape[-2:-1] == (self.length,) else np.s_[...]
            hidden = ((full <= _HIDDEN_BELOW) | (keys >= probe.tokens))[rows]
            if not np.where(hidden, value[rows] <= _HIDDEN_BELOW, value[rows] == full[rows]).all():
                return None
        kmask = self.new.reshape(self.kmask, (1,) * (full.ndim - 1) + (self.length,))
        if full.shape == self.new.shape(kmask) and not full.any():
            return kmask
        return self.new.add(kmask, self.new.table(np.maximum(full, np.float32(MASKED))))

    def _as_switch(self, values: list[np.ndarray]) -> Ref | None:
        """Writes a value that is one number on tokens and another on padding, along some axis."""
        shape = values[0].shape
        on, off = float(values[0].flat[0]), float(values[-1].flat[-1] if self.length > 1 else 0)
        for axis in (axis for axis, size in enumerate(shape) if size == self.length):
            along = tuple(size if index == axis else 1 for index, size in enumerate(shape))
            position = np.arange(self.length).reshape(along)
            if all(
                (v == np.where(position < p.tokens, on, off)).all() for p, v in zip(self.probes, values, strict=True)
            ):
                switch = self.new.reshape(self.keep, along)
                if (on, off) != (1, 0):
                    switch = self.new.add(self.new.mul(switch, on - off), off)
                return switch if along == shape else self.new.op("expand.default", switch, list(shape), shape=shape)
        return None
