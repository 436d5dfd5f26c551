"""A conversion without the exporter's second trace gives torch's values, and is taken only where it is safe."""

from pathlib import Path
from unittest import mock

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import ExportedProgram

from edgekiln.graphs.capture import dynamic
from edgekiln.graphs.part import Part
from edgekiln.targets.onnx.build.convert import converted


def small_operators(x):
    left, right = nn.functional.rms_norm(x, [4]).chunk(2, -1)
    return ((1 - left) * ((left > 0) & (right > 0)).to(x.dtype)).flatten(1)


def idle_dropout_of_the_input(x):
    return nn.functional.dropout(x, training=False)


def in_place_on_a_new_tensor(x):
    return (x * 2).add_(x).relu_() + 1


def in_place_through_a_view(x):
    y = x * 2
    y[:, 0].relu_()
    return y + 1


def in_place_under_a_view(x):
    y = x * 2
    view = y.transpose(0, 1)
    y.relu_()
    return view + 1


def in_place_on_what_a_cast_passed_on(x):
    y = x * 2
    return y.type_as(x).relu_() + y


def checked_values_in_a_second_trace(x):
    for limit in (100, 200):
        torch._check_tensor_all(x < limit)
    return in_place_through_a_view(x)


@pytest.mark.parametrize(
    ("forward", "traces"),
    [
        (small_operators, 0),
        (idle_dropout_of_the_input, 0),
        (in_place_on_a_new_tensor, 0),
        (in_place_through_a_view, 1),
        (in_place_under_a_view, 1),
        (in_place_on_what_a_cast_passed_on, 1),
        (checked_values_in_a_second_trace, 1),
    ],
)
def test_it_gives_torchs_values_at_another_length(forward, traces):
    part = Part(lambda x: {"y": forward(x)}, {"x": torch.ones(2, 3, 4)}, axes={"x": ("batch", "length")})
    dynamic.export(nn.Identity(), part, None, Path("graph.pt2"))
    whole = ExportedProgram.run_decompositions
    with mock.patch.object(ExportedProgram, "run_decompositions", autospec=True, side_effect=whole) as traced:
        model = ir.to_proto(converted(Path("graph.pt2"), 18)).SerializeToString()
    x = torch.randn(1, 5, 4, generator=torch.Generator().manual_seed(0))
    (actual,) = onnxruntime.InferenceSession(model).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(actual, forward(x), atol=1e-6)
    assert traced.call_count == traces
