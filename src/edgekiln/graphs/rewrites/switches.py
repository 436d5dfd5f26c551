"""Rewrites the booleans that a model derives from its mask of ones and zeros as float arithmetic."""

import torch

from edgekiln.graphs.graph import DType, Graph, Ref, Type
from edgekiln.graphs.replay import evaluate
from edgekiln.graphs.rewrites.builder import Builder

_MOVES = frozenset({"expand", "permute", "reshape", "select", "slice", "squeeze", "transpose", "unsqueeze"})
_ARITHMETIC = frozenset({"add", "div", "mul", "rsub", "sub"})
_TESTS = frozenset({"bitwise_not", "eq", "ge", "gt", "le", "logical_not", "lt", "ne", "to"})


def float_switches(graph: Graph, mask: str) -> Graph:
    new, replaced, binary = Builder(graph), dict[str, Ref](), {mask}

    def cast_back(name: str) -> Ref:
        dtype = graph.types[name].dtype
        return new.op("to.dtype", replaced.get(name, Ref(name)), DType(dtype), dtype=dtype)

    for node in graph.nodes:
        op, result, new.module = node.op.partition(".")[0], node.outputs[0], node.module
        if len(node.inputs) != 1 or node.inputs[0] not in binary or op not in _MOVES | _TESTS:
            is_arithmetic = op in _ARITHMETIC and graph.types[result].is_float
            needed = [name for name in node.inputs if name in binary and not graph.types[name].is_float]
            new.keep(node, replaced if is_arithmetic else replaced | {name: cast_back(name) for name in needed})
            continue
        binary.add(result)
        given = node.inputs[0]
        if op in _MOVES:
            new.keep(node, replaced)
            new.graph.types[result] = Type("float32", graph.types[result].shape)
            continue
        both = torch.tensor([0, 1]).to(getattr(torch, graph.types[given].dtype))
        off, on = evaluate([node], {given: both}, [result])[result].float().tolist()
        x = replaced.get(given, Ref(given))
        replaced[result] = x if (off, on) == (0, 1) else new.add(new.mul(x, on - off), off)
    return new.finish(replaced)
