"""Finds residual streams that outgrow fp16, as T5's do, and scales them down.

A stream is a chain of sums that nothing but norms reads. Dividing all that is added to it by one number, and telling
its norms, leaves the function as it was. Where a term is a linear layer's output, the weights are divided instead.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from edgekiln.calibration.decisions import CAP, NORM_OPS, NormDecision
from edgekiln.graphs.graph import Graph, Node, Ref

_OVERFLOWS = 2.0**16
_WANTED_PEAK = 2.0**13  # As with a norm's input, eight times larger input still fits.


@dataclass
class Stream:
    norms: list[str] = field(default_factory=list)  # Their modules.
    weights: set[str] = field(default_factory=set)  # Of the linear layers that write to it.
    terms: set[str] = field(default_factory=set)  # Other values that are added to it.
    readers: set[str] = field(default_factory=set)  # The outputs of its sums and norms.

    def divisor(self, decisions: Mapping[str, NormDecision]) -> int:
        """Gives the number by which a stream is divided, which is 1 unless calibration saw it overflow."""
        bound = max(decisions[norm].scale * CAP if norm in decisions else 0 for norm in self.norms)
        return int(bound / _WANTED_PEAK) if bound > _OVERFLOWS else 1


def streams(graph: Graph) -> list[Stream]:
    """Finds the residual streams that have several norms.

    After a norm that replaces its input, a sum starts anew and stays small.
    """
    body = graph.body()
    makers = {node.outputs[0]: node for node in body}
    users: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            users[name].append(node)
    found: list[Stream] = []
    for last in (node for node in reversed(body) if node.op in NORM_OPS):
        if any(last.outputs[0] in stream.readers for stream in found):
            continue
        sums, terms = _sums_into(last.inputs[0], makers)
        norms = [
            user for name in (*sums, *terms) for user in users[name] if user.op in NORM_OPS and user.inputs[0] == name
        ]
        readers = {*sums, *(norm.outputs[0] for norm in norms)}
        closed = all(user.outputs[0] in readers for name in sums for user in users[name])
        taken = any(readers & stream.readers for stream in found)
        if len(norms) < 2 or not closed or taken or not set(sums).isdisjoint(graph.outputs.values()):
            continue
        stream = Stream([norm.module for norm in norms], readers=readers)
        for term in terms:
            own = makers[term].inputs[1:] if term in makers and makers[term].op == "linear.default" else []
            is_private = all(name in graph.weights and len(users[name]) == 1 for name in own)
            if own and is_private and term not in graph.outputs.values() and len(users[term]) == 1:
                stream.weights.update(graph.weights[name] for name in own)
            else:
                stream.terms.add(term)
        found.append(stream)
    return found


def _sums_into(value: str, makers: Mapping[str, Node]) -> tuple[list[str], list[str]]:
    sums, terms, pending = dict[str, None](), dict[str, None](), [value]
    while pending:
        name = pending.pop()
        node = makers.get(name)
        if not (node and node.op == "add.Tensor" and not node.kwargs and all(isinstance(a, Ref) for a in node.args)):
            terms[name] = None
        elif name not in sums:
            sums[name] = None
            pending += node.inputs
    return list(sums), list(terms)
