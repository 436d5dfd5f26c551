"""Takes single operators to the vendors' runtimes, and prints each one's error against torch as JSON.

It is a program of its own because these runtimes start threads, and the tests fork.
"""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from edgekiln.errors import KilnError
from edgekiln.graphs.capture.trace import trace
from edgekiln.graphs.part import Part
from edgekiln.host.release.provenance import Provenance
from edgekiln.weights.tensor_file import Weights

EXPRESSIONS = [
    "F.gelu(x) + F.gelu(x, approximate='tanh') * F.silu(x)",
    "x.erf() + x.tanh() + x.sigmoid() + x.sin() * x.cos() + x.expm1() / 9",
    "(x.abs() + 1).log() + (x.abs() + 1).sqrt() + (x.abs() + 1).rsqrt() + (x.abs() + 1) ** 1.5 + (x.abs() + 1) ** -1",
    "x ** 3 - 2 * x ** 2 + (3 - x) + torch.add(x, x.flip(-1), alpha=2)",
    "F.hardswish(x) + F.hardsigmoid(x) + F.relu6(4 * x) + F.leaky_relu(x, 0.2) + F.elu(x) + x.clamp(-1, 0.5)",
    "F.softplus(x) + F.mish(x) + x.log_softmax(1) + x.logsumexp(-1, True) + F.prelu(x, w[0, :4])",
    "F.layer_norm(x, (6, 8)) + F.rms_norm(x, (8,), w[0]) + F.group_norm(x, 2) + F.normalize(x, dim=1)",
    "(x @ x.mT).softmax(-1) @ x + F.linear(x, w, w[1]) + x @ w",
    "F.conv2d(x, k, w[0, :4], padding='same') + F.conv2d(x, k[:, :1], groups=4, padding=2, dilation=2)",
    "F.conv1d(x[:, :, 0], k[..., 0], stride=2, padding=1)",
    "F.conv_transpose2d(x, k, stride=2, padding=1, output_padding=1)",
    "F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 2) + F.adaptive_avg_pool2d(x, (3, 4))",
    "F.max_pool1d(x[0], 2) + F.avg_pool1d(x[0], 3, 2, 1)",
    "F.interpolate(x, scale_factor=2) + F.interpolate(x, scale_factor=2, mode='bilinear')",
    "F.pixel_unshuffle(F.pixel_shuffle(x, 2) * 2, 2)",
    "F.pad(x, (1, 2, 0, 1), value=1.5) + F.pad(x, (2, 1, 1, 0), 'reflect') + F.pad(x, (3, 0, 1, 0))",
    "torch.stack([x[..., ::2], x[..., -4:], *x.chunk(2, -1)], 1).unbind(2)[1].repeat(1, 2, 1, 1)",
    "x.amax(1, True).expand_as(x) + x.mean((2, 3), True) + x.sum() / 50 + x.amin(-1)[..., None] + x.cumsum(-1)",
    "torch.maximum(x, x.roll(1, 2)) - torch.minimum(x, w[0]) + x[:, [2, 0, 1, 1]] + x.select(2, -1)[:, :, None]",
    "torch.where(x > 0, x, 2 * x) + x.masked_fill(x < -1, -1)",
    "((1.0 - (x[:, :1] < 9).long()) * -10000.0 + x).softmax(-1) @ w",
    "x.sum(2) / (x < 9).sum(2) + x.max(2).values + x.min(2)[0] + (x.mean() * 2).unsqueeze(0).expand(8)",
    "torch.cat([x.masked_fill((x > -9) * (x > 9), 1), (x < 9).long()], -1)",
    "x[torch.arange(1), (x[:, :, 0, 0] < 9).sum(1) - 1]",
    "x.erfinv()",
]
_PROVENANCE = Provenance(repository=None, revision=None)


def on_qnn(graph, folder, recipe, samples):
    from edgekiln.targets.qnn.build.compile import compile_context
    from edgekiln.targets.qnn.planning.planner import NpuPlanner
    from edgekiln.targets.qnn.run import ContextRunner
    from edgekiln.targets.qnn.typed import typed_functions

    inputs = {"weights": folder / "weights"}
    if recipe != "fp16":
        gate = SimpleNamespace(drive=lambda runner, _: [runner.run("L1", {"x": x.numpy()}) for x in samples])
        planner = NpuPlanner({"L1": graph}, Weights(inputs["weights"]), recipe, "SM8750", lambda _: gate)
        planner.plain().save(inputs.setdefault("decisions", folder / "plan.json"))
    functions = typed_functions({"L1": graph}, inputs, recipe)
    compile_context(functions, "SM8750", _PROVENANCE, folder / "op.onnx", folder / "op.context", "op.context")
    return ContextRunner(folder / "op.onnx")


def on_coreai(graph, folder, recipe, samples):
    from edgekiln.targets.coreai.convert import convert
    from edgekiln.targets.coreai.lowering import lowered
    from edgekiln.targets.coreai.run import AssetRunner

    convert(lowered({"L1": graph}, {"weights": folder / "weights"}, recipe), recipe, _PROVENANCE, folder / "op.aimodel")
    return AssetRunner(folder / "op.aimodel")


def error_of(expression, target, recipe):
    torch.manual_seed(0)
    scope = {"torch": torch, "F": nn.functional, "w": torch.randn(8, 8) / 2, "k": torch.randn(4, 4, 3, 3) / 4}
    samples = torch.randn(4, 1, 4, 6, 8)
    part = Part(lambda x: {"y": eval(expression, scope | {"x": x})}, {"x": samples[1].clone()})
    with tempfile.TemporaryDirectory() as scratch:
        save_file({}, Path(scratch, "weights"), {"base_prefix": "", "ties": "{}"})
        try:
            graph = trace(nn.Module(), lambda _: part, 1, host_lookup=False)
            actual = globals()[f"on_{target}"](graph, Path(scratch), recipe, samples).run(
                "L1", {"x": samples[0].numpy()}
            )
        except KilnError as error:
            return str(error)
    expected = part.forward(samples[0])["y"].numpy()
    return float(np.linalg.norm(actual["y"] - expected) / np.linalg.norm(expected))


if __name__ == "__main__":
    target, *recipes = sys.argv[1:]
    found = {recipe: {each: error_of(each, target, recipe) for each in EXPRESSIONS} for recipe in recipes}
    print(json.dumps(found))
