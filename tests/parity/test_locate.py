"""A planted fault in each stage: the report must name the stage, the module and a fix that works."""

from pathlib import Path

import owned
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from edgekiln.store.job import Job
from edgekiln.targets.executorch.build import methods
from edgekiln.weights.tensor_file import Weights


def fault_of(report):
    fault = report["graphs"]["net"]["fault"]
    assert report["verdict"] == "fail"
    assert f"diverges is {fault['stage']}" in report["reasons"][0]
    return fault["stage"], (fault["culprit"] or {}).get("module"), fault["fix"]


def test_a_fault_is_looked_for_only_after_a_fail(tmp_path):
    project = owned.project(tmp_path)
    assert project.ship("coreml", "net", "fp16")["graphs"]["net"]["fault"] is None
    assert project.json("results/measurements/coreml/net_fp16.json")["diagnosis"] is None
    assert fault_of(project.ship("coreml", "net", "fp16", gates={"rel_l2_mean": 1e-6}))[0] == "precision"


@pytest.mark.parametrize("target", ["coreml", "executorch"])
def test_padding_that_leaks(tmp_path, target):
    body = "return self.head(self.mix(self.first(frames)))"
    report = owned.project(tmp_path, body, modules="self.mix = nn.Softmax(1)").ship(target, "net", "fp32")
    assert fault_of(report)[:2] == ("rewrite", "mix")


GATED = """
values, gate = self.first(frames).chunk(2, -1)
return self.head(self.down(self.up((self.act(values) * gate).repeat(1, 1, 2))))
"""
# The converter folds the sum into the first layer's bias, so that no operator gives that layer's own output.
FUSED = "return self.head(self.down(self.up(self.act(self.first(frames) + 2))))"


@pytest.mark.parametrize(
    ("target", "recipe", "body"),
    [("coreml", "fp16", GATED), ("coreml", "fp16", FUSED), ("coreml", "int8", GATED), ("onnx", "fp32", owned.CHAIN)],
    ids=["coreml-gated", "coreml-fused", "coreml-int8", "onnx"],
)
def test_a_weight_that_conversion_gets_wrong(tmp_path, monkeypatch, target, recipe, body):
    project = owned.project(tmp_path, body)
    checked = Weights.checked
    with monkeypatch.context() as planted:
        planted.setattr(
            Weights, "checked", lambda self, name, shape: checked(self, name, shape) + 0.3 * (name == "up.bias")
        )
        project.build(f"results/{target}/net_{recipe}.{'mlpackage' if target == 'coreml' else 'onnx'}")
    assert fault_of(project.ship(target, "net", recipe))[:2] == ("conversion", "up")


def test_executorch_shows_nothing_inside_so_only_the_stage_is_named(tmp_path, monkeypatch):
    project, as_fx = owned.project(tmp_path), methods.as_fx
    monkeypatch.setattr(methods, "as_fx", lambda graph, given: as_fx(graph, {k: given[k] * 1.1 for k in given}))
    stage, module, fix = fault_of(project.ship("executorch", "net", "fp32"))
    assert (stage, module) == ("conversion", None)
    assert "executorch.route: plain" in fix


@pytest.mark.parametrize("target", ["coreml", "executorch"])
def test_a_fault_of_linking_is_mended_by_the_route_that_is_named(tmp_path, monkeypatch, target):
    project, build = owned.project(tmp_path), Job.build

    def linking_other_weights(job):
        is_plain = "plain" in Path("config.yaml").read_text()
        if job.step in ("coreml_link", "executorch_lower") and not is_plain:
            tensors = load_file(job.inputs["weights"])
            with safe_open(job.inputs["weights"], "numpy") as file:
                save_file(tensors | {"up.bias": tensors["up.bias"] + 1}, "other", file.metadata())
            job = job.model_copy(update={"inputs": job.inputs | {"weights": Path("other")}})
        return build(job)

    monkeypatch.setattr(Job, "build", linking_other_weights)
    assert f"{target}.route: plain" in fault_of(project.ship(target, "net", "fp32"))[2]
    project.set(f"graphs.net.{target}.route", "plain")
    assert project.ship(target, "net", "fp32")["verdict"] == "pass"


def test_a_norm_that_overflows_with_its_range(tmp_path):
    project = owned.project(tmp_path, adjust=lambda net: net.down.weight.mul_(2000))
    project.set("graphs.net.norm_scaling", False)
    report = project.ship("coreml", "net", "fp16")
    assert fault_of(report) == ("precision", "norm", "Set `norm_scaling: true` on the graph.")
    assert 256 < report["graphs"]["net"]["fault"]["culprit"]["input_peak"] < 10_000
    assert report["graphs"]["net"]["neural_engine"]["L16"]["warnings"] == ["values beyond fp16 in norm"]


def with_a_lossy_module(folder, large):
    modules = f"self.shift = nn.Identity(); self.shift.forward = lambda x: (x + {large}).abs() - {large}"
    return owned.project(folder, "return self.head(self.shift(self.first(frames)))", modules=modules)


def test_a_module_that_fp16_ruins_is_found_and_kept_in_fp32_and_the_cost_is_told(tmp_path):
    project = with_a_lossy_module(tmp_path, 2000)
    report = project.ship("coreml", "net", "fp16")
    assert (report["verdict"], report["graphs"]["net"]["in_fp32"]) == ("pass", ["shift"])
    assert "fp16 ruins shift" in project.said and "off the Neural Engine" in project.said


def test_precision_that_is_lost_in_one_module_is_mended_by_the_fix_that_is_named(tmp_path):
    project = with_a_lossy_module(tmp_path, 50)  # Too slight a loss for the build to act by itself.
    fix = "Set `coreml.fp32_modules: [shift]` on the graph."
    assert fault_of(project.ship("coreml", "net", "fp16")) == ("precision", "shift", fix)
    project.set("graphs.net.coreml.fp32_modules", ["shift"])
    graph = project.ship("coreml", "net", "fp16")["graphs"]["net"]
    assert (graph["fault"], graph["in_fp32"]) == (None, ["shift", "head"])
    assert graph["neural_engine"]["L16"]["blockers"] == ["fp32 compute in shift, head"]
    project.set("graphs.net.coreml.fp32_modules", ["sh?ft"])
    assert project.ship("coreml", "net", "fp16")["graphs"]["net"]["in_fp32"] == ["shift", "head"]


def test_a_chunk_in_a_module_that_is_kept_in_fp32_is_not_rounded(tmp_path):
    forward = "lambda x: torch.cat((x + 2000).abs().chunk(2, -1)[::-1], -1) - 2000"
    modules = f"self.shift = nn.Identity(); self.shift.forward = {forward}"
    project = owned.project(tmp_path, "return self.head(self.shift(self.first(frames)))", modules=modules)
    project.set("graphs.net.coreml.fp32_modules", ["shift"])
    assert project.ship("coreml", "net", "fp16")["verdict"] == "pass"


def test_values_beyond_fp16_outside_a_norm_stay_in_fp32_and_the_report_says_so(tmp_path):
    def adjust(net):
        net.up.weight *= 3e5
        net.down.weight /= 3e3

    project = owned.project(tmp_path, adjust=adjust)
    report = project.ship("coreml", "net", "fp16")
    graph = report["graphs"]["net"]
    assert (report["verdict"], graph["in_fp32"]) == ("pass", ["up", "down"])
    assert graph["headroom"]["up"] < 1 < graph["headroom"]["down"]


@pytest.mark.parametrize("target", ["onnx", "executorch", "coreml"])
def test_a_layer_that_the_plain_recipe_ruins(tmp_path, target):
    def adjust(net):
        net.up.weight[0] /= 300  # One channel is tiny, and the weights that read it dwarf the rest.
        net.up.bias[0] /= 300
        net.down.weight[:, 0] *= 300

    project = owned.project(tmp_path, adjust=adjust)
    project.set("graphs.net.quantization", "plain")
    stage, module, fix = fault_of(project.ship(target, "net", "int8"))
    assert (stage, module) == ("quantization", "down")
    assert "quantization: search" in fix
