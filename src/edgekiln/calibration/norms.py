"""Rewrites norms to survive fp16: norm(x * f) with eps * f^2 is the same function, for any factor f.

f is either one calibrated power of two, or per token, where no single factor can serve both the
largest token (its square overflows) and the smallest (its square is subnormal).
"""

import math
from collections.abc import Mapping

import numpy as np

from edgekiln.calibration.decisions import NORM_OPS, SMALLEST_NORMAL, NormDecision
from edgekiln.calibration.streams import Stream, streams
from edgekiln.graphs.binding import FACTOR
from edgekiln.graphs.graph import Graph, Node, Ref
from edgekiln.graphs.rewrites.batch_norms import fold_batch_norms
from edgekiln.graphs.rewrites.builder import ANY_OPERATOR, Builder, Makers, rewritten

TOKEN_PEAK = 8.0  # A thousand squares of this still sum within fp16, and TOKEN_PEAK / 65504 is normal.
SWITCH = "norm:peak:"  # Scalars with this prefix are zero where the per-token path is not needed.

Decisions = Mapping[str, NormDecision]
_UNSEEN = NormDecision(scale=1, per_token=True)  # Safe for a norm that no calibration sample reached.


def epsilon(op: str, args: list) -> float:
    """Trailing arguments that have their default value are not passed."""
    index, default = (4, 1e-5) if op == "layer_norm.default" else (3, None)
    given = args[index] if len(args) > index else default
    return float(np.finfo(np.float32).eps) if given is None else given


def lower_norms(graph: Graph, *, precision: str, scale_norms: bool, decisions: Decisions | None = None) -> Graph:
    """Spells norms out. Without `decisions` each gets both factors, and the linker keeps the one it needs."""
    graph = fold_batch_norms(graph)
    found = [s for s in streams(graph) if decisions is None or s.divisor(decisions) > 1] if scale_norms else []
    stream_of = {reader: stream for stream in found for reader in stream.readers}
    divided: dict[str, Ref] = {}

    def with_divided_terms(new: Builder, node: Node, stream: Stream) -> Node:
        swapped = {}
        for old, now in zip(new.original.inputs, node.inputs, strict=True):
            if old in stream.terms:
                if old not in divided:
                    divided[old] = new.mul(Ref(now), new.scalar(_stream_name(stream)))
                swapped[now] = divided[old]
        return node.with_arguments(lambda leaf: swapped.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf)

    def lower(new: Builder, node: Node, _: Makers) -> Ref | list[Ref] | None:
        stream = stream_of.get(node.outputs[0])
        node = with_divided_terms(new, node, stream) if stream else node
        # In fp16 a fused norm would hide the squares that the hardware computes, and their overflow.
        if node.op == "rms_norm.default" or (node.op in NORM_OPS and precision != "fp32"):
            per_token = None if decisions is None else decisions.get(node.module, _UNSEEN).per_token
            fixed, per_token = scale_norms and per_token is not True, scale_norms and per_token is not False
            return _norm(new, node, fixed=fixed, per_token=per_token, in_stream=bool(stream))
        return new.copy(node) if stream else None

    return rewritten(graph, {ANY_OPERATOR: lower}, constants_too=True)


def norm_scalars(graph: Graph, decisions: Decisions) -> dict[str, np.ndarray]:
    """Gives values for the scalars that `lower_norms` adds to this graph."""
    scalars: dict[str, np.ndarray] = {}
    divisors: dict[str, int] = {}
    for stream in streams(graph):
        divisor = stream.divisor(decisions)
        divisors |= dict.fromkeys(stream.norms, divisor)
        names = [_stream_name(stream), *(f"{FACTOR}{weight}" for weight in stream.weights if divisor > 1)]
        scalars |= dict.fromkeys(names, np.asarray(1 / divisor, np.float32))
    for node in (node for node in graph.nodes if node.op in NORM_OPS):
        decision, divisor = decisions.get(node.module, _UNSEEN), divisors.get(node.module, 1)
        factor, eps = 0.0 if decision.per_token else 1 / decision.scale, epsilon(node.op, node.args)
        values = (TOKEN_PEAK * decision.per_token, factor * divisor, eps * factor**2, abs(eps) ** 0.5 / divisor)
        # Rounded here, since coremltools would raise an epsilon that underflows to 6e-8.
        scalars |= {n: np.asarray(np.float16(v), np.float32) for n, v in zip(_names(node), values, strict=True)}
    return scalars


def _stream_name(stream: Stream) -> str:
    return f"stream:{min(stream.norms)}"


def _names(node: Node) -> tuple[str, str, str, str]:
    eps = epsilon(node.op, node.args)
    return (
        f"{SWITCH}{node.module}",
        f"norm:factor:{node.module}",
        f"norm:eps:{eps}:{node.module}",
        f"norm:root:{eps}:{node.module}",
    )


def _norm(new: Builder, node: Node, *, fixed: bool, per_token: bool, in_stream: bool) -> Ref:
    x, normalised = node.args[:2]
    weight, bias = (*node.args[2:], None, None)[:2]
    centred, eps = node.op == "layer_norm.default", epsilon(node.op, node.args)
    axes = list(range(-len(normalised), 0))
    reduced = new.shape(x)[: -len(axes)] + (1,) * len(axes)
    peak_name, factor_name, eps_name, root_name = _names(node)

    factors: list[Ref] = []
    epsilons: list[Ref | float] = [] if fixed or per_token else [eps]
    if per_token:
        peak = new.op("amax.default", new.abs(x), axes, True, shape=reduced)
        # The floor keeps the factor, and eps times its square, within fp16.
        peak = new.op("clamp_min.default", peak, max(math.sqrt(eps), TOKEN_PEAK * SMALLEST_NORMAL))
        factors.append(new.div(new.scalar(peak_name), peak))
        root = new.mul(factors[0], new.scalar(root_name) if in_stream else math.sqrt(eps))
        epsilons.append(new.mul(root, root))
    if fixed:
        factors.append(new.scalar(factor_name))
        epsilons.append(new.scalar(eps_name))
    if factors:
        x = new.mul(x, new.add(*factors) if len(factors) > 1 else factors[0])
    if centred:
        x = new.sub(x, new.op("mean.dim", x, axes, True, shape=reduced))
    variance = new.op("mean.dim", new.mul(x, x), axes, True, shape=reduced)
    for term in epsilons:
        variance = new.add(variance, term)
    if factors:  # Or an all-zero row gives 0 * inf where subnormals are flushed.
        variance = new.op("clamp_min.default", variance, SMALLEST_NORMAL)
    x = new.mul(x, new.op("rsqrt.default", variance))
    if weight is not None:
        x = new.mul(x, weight)
    return new.add(x, bias) if centred and bias is not None else x
