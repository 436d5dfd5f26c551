"""A captured graph, replayed on another input, against the code that it was captured from."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from edgekiln.errors import KilnError
from edgekiln.graphs.capture.trace import trace
from edgekiln.graphs.part import Part
from edgekiln.graphs.replay import evaluate


def check(function, *shape):
    example, other = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    graph = trace(nn.Module(), lambda _: Part(lambda x: {"y": function(x)}, {"x": example}), 1, host_lookup=False)
    known = {name: torch.from_numpy(table) for name, table in graph.tables.items()} | {"x": other.clone()}
    actual = evaluate(graph.nodes, known, graph.outputs.values())[graph.outputs["y"]]
    torch.testing.assert_close(actual, function(other), rtol=1e-4, atol=1e-4)
    assert max(len(graph.types[name].shape) for node in graph.body() for name in node.outputs) <= 5


VIEWS = [
    "[1:]",
    "[:, ::2]",
    "[..., -1:]",
    ".transpose(0, -1)",
    ".unsqueeze(1)",
    ".unbind(0)[0][None]",
    ".chunk(2, -1)[0]",
]
WRITES = ["v.mul_(3)", "v.copy_(v.flip(0) + 1)", "v.zero_()", "v.masked_fill_(v > 0, 7)", "v[...] = x.mean()"]


@given(st.lists(st.sampled_from(VIEWS), max_size=3, unique=True), st.sampled_from(VIEWS), st.sampled_from(WRITES))
def test_a_write_through_any_view_shows_in_every_other(views, sibling, write):
    def function(x):
        scope = {"x": x, "y": x + 1}
        exec(f"s = y{sibling}; v = y{''.join(views)}; {write}", scope)
        return torch.cat([scope[name].flatten() for name in "xysv"])

    check(function, 3, 4, 5)


STEPS = [
    "x.permute(order)",
    "x.transpose(axis, 0).softmax(axis)",
    "x * x.mean([axis, (axis + 2) % 7], keepdim=True)",
    "x + x.amax([0, 2, 4, 6], keepdim=True)",
    "torch.cat([x, x.narrow(axis, 0, 1)], axis)",
    "torch.stack(x.unbind(axis)[::-1], 0)",
    "x @ x.narrow(1, 0, 1).mT",
    "x.narrow(axis, 0, 1).expand_as(x).repeat(1, 2, 1, 1, 1, 1, 1)",
    "torch.nn.functional.layer_norm(torch.nn.functional.pad(x, (1, 1)), [x.shape[-1] + 2])",
    "torch.where(x > 0, x, x.roll(1, axis))",
]


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=3), st.permutations(range(7)), st.integers(0, 6))
def test_seven_axes_are_folded_into_five(steps, order, axis):
    def function(x):
        x = x.view(2, 3, 1, 2, 2, 3, 2)
        for step in steps:
            x = eval(step, {"torch": torch, "x": x, "order": order, "axis": axis})
        return x.flatten()

    check(function, 144)


@pytest.mark.parametrize(
    "expression",
    [
        "torch.fft.ifft2(torch.fft.fft2(x) * torch.polar(x.abs(), x)).imag",
        "torch.view_as_real(torch.view_as_complex(x.view(7, 3, 2)) * 1j)",
        "torch.linalg.solve_triangular(x[:5, :5] / 3, x[:5], upper=False, unitriangular=True)",
        "torch.linalg.solve_triangular(x[:6] + 5 * torch.eye(6), x, upper=True, left=False)",
        "x.std(0, unbiased=False) + x.var(0, keepdim=True) + x.prod(0) + x.sort(0).values",
        "x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.5) + torch.rsqrt((x * x).sum(1, True) + 2.0) * x",
        "torch.stft(x, 4, 2, window=torch.hann_window(4), return_complex=True).abs()",
        "x.masked_scatter(x > 0, x * 2).unfold(0, 3, 2)",
        "torch.nn.functional.interpolate(x[None, None], (5, 9), mode='bicubic')",
    ],
)
def test_an_operator_that_a_target_lacks_is_written_with_others(expression):
    check(lambda x: eval(expression, {"torch": torch, "x": x}), 7, 6)


def checked(x):
    if x.abs().max() > 100:
        raise ValueError("out of range")
    return x + 1


def branching(x):
    return x + 1 if x.abs().max() < 100 else x - 1


def test_a_check_is_left_out_and_a_branch_is_refused_at_its_line():
    check(checked, 4)
    line = branching.__code__.co_firstlineno + 1
    with pytest.raises(KilnError, match=rf"test_operators.py, line {line}: .* reads a tensor's value .*torch.where"):
        check(branching, 4)
