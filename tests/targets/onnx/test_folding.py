"""Smoothing that is folded into a layer norm, against onnxruntime on the graph as it was."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx_ir.passes.common import RemoveUnusedNodesPass

from edgekiln.targets.onnx.build import folding, layers
from edgekiln.targets.onnx.build.writer import Writer, replace
from edgekiln.weights.quantized.treatments import Layer, Smoothing
from edgekiln.weights.quantized.vectors import packed

WIDTH = 64
SAME, OTHER = ("smoothed7", 1), ("smoothed7", 2)


def linked(readers, *, has_bias=True, shows_norm=False):
    """A norm, and for each reader a linear layer with that treatment and the smoothing of that seed."""
    names, draw = [f"y{index}" for index in range(len(readers))], np.random.default_rng(0)
    outputs = ", ".join(f"float[1, N, {WIDTH}] {name}" for name in names + ["normed"] * shows_norm)
    body = [f"normed = LayerNormalization <epsilon = 0.5> (x, gain{', bias' * has_bias})"]
    body += [f"{name} = Identity(normed)" for name in names]
    text = f'<ir_version: 8, opset_import: ["": 18]> g (float[1, N, {WIDTH}] x) => ({outputs}) {{ {" ".join(body)} }}'
    proto = onnx.parser.parse_model(text)
    for name in ("gain", "bias")[: 1 + has_bias]:
        proto.graph.initializer.append(onnx.numpy_helper.from_array(draw.normal(1, 0.5, WIDTH).astype("f"), name))
    model = ir.from_proto(proto)
    for node, (treatment, seed) in zip(list(model.graph)[1:], readers, strict=True):
        means, multipliers = map(packed, np.random.default_rng(seed).uniform(0.5, 2, (2, WIDTH)))
        layer = Layer.of(
            "linear", (WIDTH, WIDTH), treatment, [3], None, Smoothing(means=means, multipliers=multipliers)
        )
        node.name, weight = node.outputs[0].name, draw.normal(size=layer.shape).astype("f")
        replace(node, [layers.matmul(Writer(node), node.inputs[0], node.name, weight, layer)])
    return model


def run(model):
    RemoveUnusedNodesPass()(model)
    proto, x = ir.to_proto(model), np.random.default_rng(0).normal(size=(1, 9, WIDTH)).astype("f")
    onnx.checker.check_model(proto, full_check=True)
    return np.stack(onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x}))


@pytest.mark.parametrize(
    ("readers", "options", "folds"),
    [
        ([SAME], {}, True),
        ([SAME] * 3, {"has_bias": False}, True),
        ([SAME, OTHER], {}, False),
        ([SAME, ("half", 1)], {}, False),
        ([("rotated7", 1)], {}, False),  # Its float channels are read as the norm gives them.
        ([SAME], {"shows_norm": True}, False),
    ],
)
def test_a_norm_takes_the_smoothing_only_if_all_its_readers_have_it(readers, options, folds):
    model = linked(readers, **options)
    folding.fold_into_norms(model.graph)
    expected = run(linked(readers, **options))
    assert np.linalg.norm(run(model) - expected) < 1e-3 * np.linalg.norm(expected)
    (norm,) = (node for node in model.graph if node.op_type == "LayerNormalization")
    assert all(reader.op_type != "Sub" for reader in norm.successors()) == folds
