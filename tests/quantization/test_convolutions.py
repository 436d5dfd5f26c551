"""Static int8 convolutions on the real runtimes, against the float model and against the search's simulation."""

import collections
import runpy
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from projects import APP, ROOT, Project, contents

import edgekiln.host
from edgekiln.quantization.simulate import Simulation
from edgekiln.targets.executorch.build.convolutions import rewrite_convolutions
from edgekiln.weights.quantized.static_convolution import IntegerConvolution
from edgekiln.weights.quantized.treatments import Coding, Decisions, Static
from edgekiln.weights.quantized.vectors import packed, unpacked

MODEL = """
from torch import nn

from edgekiln.tasks.own_model import Input, OwnModel


def unit(inputs, outputs, size, *after, **options):
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *after)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = unit(3, 16, 3, nn.ReLU(), nn.MaxPool2d(2), bias=False)
        self.blocks = nn.ModuleList(nn.Sequential(unit(16, 16, 3, nn.ReLU(True)), unit(16, 16, 1)) for _ in "ab")
        self.mobile = nn.Sequential(unit(16, 32, 1, nn.ReLU6()), unit(32, 32, 5, nn.SiLU(), groups=32))
        self.along = nn.Conv1d(32, 16, 3, groups=2)

    def forward(self, image):
        x = self.stem(image)
        for block in self.blocks:
            y = block(x)
            y += x
            x = y.relu()
        return self.along(self.mobile(x).mean(2))


class Mine(OwnModel):
    inputs = dict(image=Input("batch", 3, 16, 16))

    def build(self):
        return Net()
"""


def image(seed):
    return np.random.default_rng(seed).uniform(-1, 1, (3, 16, 16)).astype(np.float32)


def train(project, step):
    torch.manual_seed(0)
    net = runpy.run_path(str(project / "model.py"))["Net"]().requires_grad_(False)
    for norm in (module for module in net.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.weight.log_normal_(0, 0.7)[::5].neg_()
        norm.bias.normal_(0.2, 0.2)
        norm.momentum = 1
    for weight in net.parameters():
        weight *= 1 + 1e-3 * step * torch.randn_like(weight)
    net(torch.tensor(np.stack([image(seed) for seed in range(8)])))
    torch.save(net.state_dict(), project / f"checkpoints/step_{step}.pt")
    return net.eval()


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    for name in ("Snakefile", "config.yaml"):
        shutil.copy(ROOT / "examples/starter" / name, tmp_path)
    made.write("model.py", MODEL)
    for name in ("checkpoints", "data/calibration", "data/evaluation"):
        (made / name).mkdir(parents=True)
    for seed in range(20):
        np.save(made / f"data/{'calibration' if seed < 16 else 'evaluation'}/{seed}.npy", image(seed))
    made.set("graphs.net", {"model": "mine"})
    made.set("releases", {"app": {"target": "onnx", "graphs": {"net": "int8"}}})
    made.net = train(made, 1)
    return made


def check_against_the_simulation(project, target):
    report = project.ship(target, "net", "int8", gates={"rel_l2_mean": 0.3})
    assert report["verdict"] == "pass"
    assert report["graphs"]["net"]["treatments"]["static"] > 0.9
    x = torch.tensor(image(99))[None]
    with Simulation(project.net).under(Decisions.load(project / f"results/quantization/{target}/net_int8.json").layers):
        simulated = project.net(x)[0]
    ((actual,),) = edgekiln.host.load(project / APP).run({"image": image(99)}).values()
    assert 2 * tiny.rel_l2(actual, simulated) < tiny.rel_l2(actual, project.net(x)[0]) < 0.1
    return report["graphs"]["net"]


def test_onnxruntime_keeps_the_activations_integer_through_a_residual_stream(project):
    check_against_the_simulation(project, "onnx")
    onnx.checker.check_model(project / "results/onnx/net_int8.onnx", full_check=True)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(project / "fused.onnx")
    onnxruntime.InferenceSession(project / "results/onnx/net_int8.onnx", options)
    operators = collections.Counter(node.op_type for node in onnx.load(project / "fused.onnx").graph.node)
    assert (operators["QLinearConv"], operators["QLinearAdd"], operators["Conv"]) == (8, 2, 0)
    assert operators["QuantizeLinear"] == 2  # The image, and what follows the SiLU.


@pytest.mark.parametrize("sizes", [{}, {"buckets": [1]}])
def test_xnnpack_takes_them_and_a_new_checkpoint_is_linked_to_the_bytes_of_lowering_it(project, sizes):
    project.set("graphs.net", {"model": "mine"} | sizes)
    graph, program = check_against_the_simulation(project, "executorch"), "results/executorch/net_int8.pte"
    assert not any("quant" in kernel or "conv" in kernel for kernel in graph["needs"]["kernels"])
    before = contents(project / program)
    shutil.copy(decisions := project / "results/quantization/executorch/net_int8.json", "earlier.json")
    project.set("graphs.net.quantization", {"start_from": "earlier.json"})
    train(project, 2)
    built = project.build(program)
    assert project.json(decisions)["method"] == "reused"
    assert not any("lowered" in name or "sensitivity" in name for name in built)
    assert "lowering with the weights" not in project.said
    linked = contents(project / program)
    project.set("graphs.net.executorch.route", "plain")
    assert project.build(program) == {program}
    assert before != linked == contents(project / program)


@given(st.integers(0, 1000), st.sampled_from([(16, 16, 3, 3), (16, 8, 1, 1), (16, 3, 5), (32, 6, 2, 2)]))
def test_rounding_keeps_the_mean_output_and_cannot_saturate(seed, shape):
    random = np.random.default_rng(seed)
    weight, bias = random.normal(0.3, 1, shape).astype(np.float32), random.normal(size=shape[0]).astype(np.float32)
    means, before, after = (packed(random.uniform(0.1, 1, size)) for size in (shape[1], shape[1], shape[0]))
    ends = {"input": Coding(low=0, high=1, divisors=before), "output": Coding(low=-9, high=9, divisors=after)}
    whole = IntegerConvolution.of(weight, bias, Static(**ends, means=means, has_norm=False, shares_input=False))
    ours = whole.restored().reshape(*shape[:2], -1).sum(-1) @ (unpacked(means) / unpacked(before)) + whole.bias
    exact = weight.reshape(*shape[:2], -1).sum(-1) @ unpacked(means) + bias
    np.testing.assert_allclose(ours * unpacked(after), exact, atol=1e-3)
    codes = whole.codes.astype(int)
    assert np.abs(2 * codes if shape[1] % 2 else codes[:, ::2] + codes[:, 1::2]).max() <= 128


def test_an_unevenly_padded_convolution_is_integer_on_executorch_too():
    torch.manual_seed(0)
    net, x = torch.nn.Conv2d(16, 16, (2, 4), padding="same", dilation=(3, 1)), torch.rand(1, 16, 9, 9)
    ends = {"input": Coding(low=0, high=1), "output": Coding(low=-2, high=2)}
    static = Static(**ends, means=packed(np.full(16, 0.5)), has_norm=False, shares_input=False)
    module = torch.export.export(net, (x,)).module(check_guards=False)
    rewrite_convolutions(module, lambda weight: static)
    module.recompile()
    (convolution,) = (node for node in module.graph.nodes if "conv2d" in str(node.target))
    assert all("dequantize" in str(each.target) for each in convolution.args[:2])
    assert 0 < tiny.rel_l2(module(x).detach(), net(x).detach()) < 0.05
