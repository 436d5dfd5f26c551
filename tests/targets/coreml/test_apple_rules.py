"""What Core ML refuses, or the Neural Engine is reported to get wrong, is rewritten, or else fails the gate."""

from pathlib import Path

import coremltools as ct
import owned
import pytest
import tiny
import torch
from projects import APP

import edgekiln.host
from edgekiln.graphs.capture.trace import trace
from edgekiln.graphs.part import Part
from edgekiln.targets.coreml.build.convert import convert
from edgekiln.targets.coreml.build.lowering import Lowering
from edgekiln.targets.coreml.executor import Executor
from edgekiln.targets.coreml.program import block_of


def operators(project, recipe):
    spec = ct.utils.load_spec(str(project / f"results/coreml/net_{recipe}.mlpackage"))
    return {operation.type for operation in block_of(spec.mlProgram.functions["L16"]).operations}


PADDED = """
x = self.first(frames).reshape(1, -1, 2, 4, 4)
x = functional.pad(x, (1, 2, 0, 1, 1, 1), "MODE")
return functional.pad(x.flatten(3).mT, (1, 0, 0, 0), "MODE").mT.flatten(2)
"""


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_on_an_early_axis_is_rewritten(tmp_path, mode):
    project = owned.project(tmp_path, PADDED.replace("MODE", mode))
    assert project.ship("coreml", "net", "fp32")["verdict"] == "pass"
    assert "pad" not in operators(project, "fp32")


def test_a_program_that_core_ml_would_refuse_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("edgekiln.targets.coreml.build.lowering.made_safe", lambda graph, *settings: graph)
    report = owned.project(tmp_path, PADDED.replace("MODE", "replicate")).ship("coreml", "net", "fp32")
    assert "on an axis before the last two" in report["reasons"][0]


EXPONENTIALS = {
    "softplus": "functional.softplus(y)",
    "beta": "functional.softplus(y, beta=0.5)",
    "small": "functional.softplus(-7 - y.abs() / 50)",
    "mish": "functional.mish(y)",
    "logsumexp": "y.logsumexp(-1)",
    "log_softmax": "y.log_softmax(-1)",
    "written_out": "(y / 3).softmax(-1).log()",
    "logsigmoid": "functional.logsigmoid(y)",
}


def test_exponentials_of_large_values_are_stable_in_fp16(tmp_path):
    body = f"y = self.first(frames) * 30\nreturn {', '.join(EXPONENTIALS.values())}"
    project = owned.project(tmp_path, body, task=f"outputs = {[f'out_{name}' for name in EXPONENTIALS]}")
    report = project.ship("coreml", "net", "fp16")
    assert (report["verdict"], report["metrics"]["rel_l2_max"] < 0.005) == ("pass", True), report["reasons"]
    assert operators(project, "fp16").isdisjoint({"softplus", "reduce_log_sum_exp", "softmax"})
    frames = owned.frames(9)
    with torch.no_grad():
        expected = project.net(torch.tensor(frames)[None], None)
    for actual, wanted in zip(edgekiln.host.load(APP).run(frames).values(), expected, strict=True):
        assert tiny.rel_l2(actual, wanted) < 0.005


def test_a_softplus_that_is_left_fails_as_on_an_m1(tmp_path, monkeypatch):
    monkeypatch.setattr("edgekiln.targets.coreml.build.lowering.made_safe", lambda graph, *settings: graph)
    report = owned.project(tmp_path, "return functional.softplus(self.first(frames) * 30)").ship(
        "coreml", "net", "fp16"
    )
    assert "with m1 overflows, L16" in report["reasons"][-1]


def test_attention_over_many_keys_keeps_its_subnormal_probabilities():
    class Attention(torch.nn.Module):
        def forward(self, scores, values):
            return {"mixed": scores.softmax(-1) @ values}

    inputs = {"scores": torch.zeros(1, 2, 1500), "values": torch.ones(1, 1500, 4)}
    inputs["scores"][..., 0] = 10  # Each other key has a probability of 4e-5, and together they have 6%.
    graph, errors = trace(Attention(), lambda _: Part(Attention(), inputs), 1, host_lookup=False), []
    for one_length in (False, True):
        lowered = Lowering("fp16", False, "iOS18", one_length).apply(graph)
        convert(lowered, {}, Lowering("fp16", False, "iOS18")).save(f"{one_length}.mlpackage")
        executor = Executor(Path(f"{one_length}.mlpackage"), flush_subnormals=True)
        (mixed,) = executor.run("main", {name: x.numpy() for name, x in inputs.items()}).values()
        errors.append(abs(mixed - 1).max())
    assert errors[0] > 0.05 > 0.002 > errors[1]


def enlarge(net):
    net.first.weight *= 15_000
    net.first.bias *= 15_000


@pytest.mark.parametrize(
    ("body", "settings"),
    [
        ("return self.norm(self.first(frames) * 1.5 / 2 + 1)", {}),
        ("return self.norm(self.first(frames))", {"coreml": {"route": "plain"}}),
        ("y = self.first(frames / 4)\nreturn self.norm(torch.cat([y[..., 8:], y[..., :8]], -1))", {}),
    ],
)
def test_values_that_overflow_on_an_m1_are_scaled_down_and_judged(tmp_path, monkeypatch, body, settings):
    project = owned.project(tmp_path, body, adjust=enlarge)
    project.set("graphs.net", {"model": "mine", "buckets": [16]} | settings)
    report = project.ship("coreml", "net", "fp16")
    graph = report["graphs"]["net"]
    assert (report["verdict"], graph["neural_engine"]["L16"]["warnings"]) == ("pass", [])
    assert list(graph["variants"]) == ["every_hardware_quirk"] and graph["fault"] is None

    monkeypatch.setattr("edgekiln.targets.coreml.build.headroom.with_headroom", lambda function, calibration: function)
    project.set("graphs.net.buckets", [17])
    assert "with m1 overflows, L17 gives NaN" in project.ship("coreml", "net", "fp16")["reasons"][-1]


def test_the_swift_snippet_asks_for_the_units_that_were_verified(built):
    built.set("graphs.encoder_static.coreml.compute_units", "cpu_and_ne")
    built.build()
    readme = (built / "results/release/apple/README.md").read_text()
    assert "computeUnits = .cpuAndNeuralEngine" in readme and "(scalars: kmask_values, shape: [1, 1, 1, 8])" in readme
