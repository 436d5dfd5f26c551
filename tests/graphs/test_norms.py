"""Norms from the module to the saved fp16 package."""

from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from edgekiln.calibration.decisions import CAP, NORM_OPS, NormDecision, NormRange
from edgekiln.calibration.norms import epsilon, lower_norms, norm_scalars
from edgekiln.graphs.binding import Constants
from edgekiln.graphs.capture.trace import trace
from edgekiln.graphs.graph import Graph
from edgekiln.graphs.part import Part
from edgekiln.graphs.replay import GraphModule
from edgekiln.host.release.provenance import Provenance
from edgekiln.targets.coreml.build.link import Contents, build_package
from edgekiln.targets.coreml.build.lowering import Lowering
from edgekiln.targets.coreml.executor import Executor
from edgekiln.weights.tensor_file import Weights, write_weights

WIDTH = 64
NORMS = {
    "LayerNorm": (lambda: nn.LayerNorm(WIDTH), 1e-5),
    "BERT's epsilon": (lambda: nn.LayerNorm(WIDTH, eps=1e-12), 1e-12),
    "RMSNorm": (lambda: nn.RMSNorm(WIDTH, eps=1e-6), 1e-6),
    "Llama": (lambda: LlamaRMSNorm(WIDTH, eps=1e-5), 1e-5),
    "T5": (lambda: T5LayerNorm(WIDTH, eps=1e-12), 1e-12),
    "Gemma": (lambda: GemmaRMSNorm(WIDTH), 1e-6),
}


def traced(norm, rows) -> tuple[Graph, Weights]:
    state = {name: tensor.numpy() for name, tensor in norm.state_dict().items()}
    write_weights(Path("w"), {name: ("float32", [WIDTH]) for name in state}, state.values(), {}, "")
    part = Part(lambda x: {"y": norm(x)}, {"x": torch.zeros(1, rows, WIDTH)})
    return trace(norm, lambda length: part, rows, host_lookup=True), Weights(Path("w"))


@pytest.mark.parametrize(("make", "eps"), NORMS.values(), ids=NORMS)
def test_large_small_and_zero_rows_are_all_finite_and_close(make, eps):
    norm, noise = tiny.randomise(make()), torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
    x = torch.stack([noise * 3000, noise * 0.01, noise * 0, noise.sign() * 3000, noise.sign() * 0.01])[None].half()
    expected = norm(x.float())[0].detach().numpy()
    graph, weights = traced(norm, 5)
    assert [epsilon(node.op, node.args) for node in graph.nodes if node.op in NORM_OPS] == [eps]
    decisions = {"": NormDecision.of(NormRange(absmax=float(x.abs().max()), rms_min=0.01))}
    contents = Contents({"L5": graph}, weights, decisions, Lowering("fp16", True, "iOS18"))
    build_package(Path("n.mlpackage"), contents, None, Provenance(repository=None, revision=None))
    for flush in (False, True):
        actual = Executor(Path("n.mlpackage"), flush_subnormals=flush).run("L5", {"x": x.numpy()})["y"][0]
        np.testing.assert_allclose(actual, expected, atol=5e-3, rtol=3e-3)


def test_a_module_that_only_looks_like_a_norm_is_left_alone():
    class LayerScaleNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(WIDTH))

        def forward(self, x):
            return x * self.weight

    assert [node.op for node in traced(LayerScaleNorm(), 1)[0].nodes] == ["mul.Tensor"]


@given(st.sampled_from(list(NORMS.values())), st.floats(-1, 4.7), st.booleans())
def test_scaling_keeps_the_function(entry, exponent, per_token):
    norm = tiny.randomise(entry[0]())
    x = torch.randn(1, 2, WIDTH, generator=torch.Generator().manual_seed(0)) * 10**exponent
    expected = norm(x).detach()
    scale = NormDecision.of(NormRange(absmax=float(x.abs().max()), rms_min=1)).scale
    decisions = {"": NormDecision(scale=scale, per_token=per_token)}
    graph, weights = traced(norm, 2)
    lowered = lower_norms(graph, precision="fp16", scale_norms=True, decisions=decisions)
    (actual,) = GraphModule(lowered, Constants(lowered, weights, norm_scalars(graph, decisions)))(x)
    assert tiny.rel_l2(actual, expected) < 1e-5


@given(st.floats(0, 65504))
def test_the_scale_is_the_smallest_power_of_two_that_meets_the_cap(absmax):
    scale = NormDecision.of(NormRange(absmax=absmax, rms_min=absmax)).scale
    assert scale.bit_count() == 1
    assert absmax / scale <= CAP * (1 + 1e-12)
    assert scale == 1 or absmax / scale > CAP / 2
