"""Qualcomm's simulator and Apple's Core AI runtime, against stock transformers and torch.

Both start threads, and the tests fork, so they run only in jobs and in programs of their own.
"""

import json
import sys
from importlib.util import find_spec

import generators
import numpy as np
import owned
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from projects import APP, ROOT, Project, contents
from torch import nn

from edgekiln.errors import KilnError
from edgekiln.graphs.binding import Constants
from edgekiln.graphs.capture.trace import trace
from edgekiln.graphs.part import Part
from edgekiln.graphs.replay import evaluate
from edgekiln.parity.measuring.trials import bounded
from edgekiln.pipeline import workflow
from edgekiln.targets.qnn.function import Function
from edgekiln.targets.qnn.planning.divisors import divided, groups
from edgekiln.tasks.task import Trial
from edgekiln.weights.quantized.vectors import packed
from edgekiln.weights.tensor_file import Weights

qnn = pytest.mark.skipif(not find_spec("onnxruntime_qnn"), reason="the extra `qnn` is not installed")
coreai = pytest.mark.skipif(not find_spec("coreai_torch"), reason="the extra `coreai` is not installed")
ARTIFACTS = {"qnn": "results/qnn/{}.onnx", "coreai": "results/coreai/{}.aimodel"}


def printed(project, *command):
    """Standard output alone, which the vendors' libraries must leave to us."""
    script = 'exec "$@" 2>errors'
    return project.run("sh", "-c", script, "sh", *command).stdout


@pytest.mark.parametrize(
    ("target", "recipe", "limit", "said"),
    [
        pytest.param("qnn", "w8a16", 0.05, "simulated", marks=qnn),
        pytest.param("coreai", "fp16", 0.01, "Core AI runtime", marks=coreai),
    ],
)
def test_an_encoder_is_released_and_gives_the_same_bytes_again(tmp_path, target, recipe, limit, said):
    model = tiny.model("bert") if target == "qnn" else tiny.overflowing_model()
    project = Project.tiny(tmp_path, model)
    project.set(f"graphs.encoder_static.{target}.max_samples", 3)
    report = project.ship(target, "encoder_static", recipe)
    graph = report["graphs"]["encoder_static"]
    assert (report["verdict"], report["samples"], said in report["executed_by"]) == ("pass", 3, True)
    assert "only 3 of 6 samples were judged, by `max_samples`" in graph["remarks"]
    assert all(scores["samples"] and scores["edges"] for scores in graph["functions"].values())
    assert f"encoder_static_{recipe}" in (project / APP / "README.md").read_text()
    assert not [*(project / APP).rglob("*.so")]
    if target == "qnn":
        assert 0.5 < graph["simulated"]["metrics"]["rel_l2_mean"] / graph["metrics"]["rel_l2_mean"] < 2

    text = tiny.texts(3)[-1]
    hidden = json.loads(printed(project, "edgekiln", "run", "app", text))["hidden"]
    assert tiny.rel_l2(np.array(hidden), tiny.output(model, text)) < limit
    assert "ok: encoder_static L16" in project.edgekiln("verify", "app")
    before = contents(project / f"results/{target}")
    # In a new process, as a fork would share this one's hash seeds.
    assert project.snakemake(ARTIFACTS[target].format(f"encoder_static_{recipe}"), "-f", env={}).built
    assert contents(project / f"results/{target}") == before


@pytest.mark.parametrize(
    ("target", "recipe"), [pytest.param("qnn", "fp16", marks=qnn), pytest.param("coreai", "fp32", marks=coreai)]
)
def test_a_planted_fault_fails_and_is_laid_to_the_conversion(tmp_path, monkeypatch, target, recipe):
    project, checked = owned.project(tmp_path), Weights.checked
    with monkeypatch.context() as planted:
        planted.setattr(
            Weights, "checked", lambda self, name, shape: checked(self, name, shape) + 0.1 * (name == "up.bias")
        )
        project.build(ARTIFACTS[target].format(f"net_{recipe}"))
    report = project.ship(target, "net", recipe)
    assert (report["verdict"], report["graphs"]["net"]["fault"]["stage"]) == ("fail", "conversion")


@coreai
def test_core_ai_names_the_module_that_fp16_ruins_and_keeps_it_in_fp32(tmp_path):
    body = "return self.head(self.lossy(self.first(frames)))"
    lossy = "self.lossy = type('Lossy', (nn.Module,), {'forward': lambda self, x: (x + 50).relu() - 50})()"
    project = owned.project(tmp_path, body, modules=lossy)
    fault = project.ship("coreai", "net", "fp16")["graphs"]["net"]["fault"]
    assert (fault["stage"], fault["culprit"]["module"]) == ("precision", "lossy")
    assert "`coreai.fp32_modules: [lossy]`" in fault["fix"]
    project.set("graphs.net.coreai.fp32_modules", ["lossy"])
    assert project.ship("coreai", "net", "fp16")["verdict"] == "pass"


@qnn
def test_the_search_widens_what_8_bits_would_ruin(tmp_path):
    project = owned.project(tmp_path, adjust=lambda net: net.up.bias[:1].add_(60) + net.down.weight[:, 0].zero_())
    project.set("graphs.net.quantization", "plain")
    report = project.ship("qnn", "net", "w8a8")
    fault = report["graphs"]["net"]["fault"]
    assert (report["verdict"], fault["stage"], fault["culprit"]["module"]) == ("fail", "quantization", "down")
    project.set("graphs.net.quantization", "search")
    assert project.ship("qnn", "net", "w8a8")["verdict"] == "pass"
    plan = project.json("results/quantization/qnn/net_w8a8.json")
    assert plan["precisions"]["up:linear"] == plan["precisions"]["down:linear"] == "a16"

    project.write("pinned.json", json.dumps(plan | {"ranges": {}}))
    project.set("graphs.net.quantization", {"pin": "pinned.json"})
    with pytest.raises(KilnError, match=r"pinned\.json: has no range for frames"):
        project.build(APP)


@qnn
def test_shared_weights_are_stored_once_and_do_not_pass_on_the_simulator(tmp_path):
    modules = "self.spread, self.wide = nn.Linear(16, 1024), nn.Linear(1024, 1024)"
    project = owned.project(tmp_path, "return self.wide(self.spread(frames))", modules=modules)
    project.set("graphs.net", {"model": "mine", "buckets": [8, 16], "qnn": {"share_weights": True}})
    report = project.ship("qnn", "net", "fp16")
    assert report["verdict"] == "fail" and "remove `qnn.share_weights`" in report["reasons"][0]
    (binary,) = (project / "results/qnn").rglob("*.bin")
    assert 1 < binary.stat().st_size / (2 * 1024**2) < 1.5


@qnn
def test_the_code_predictor_is_judged_through_the_socket(tmp_path, monkeypatch):
    project, oracle = generators.predictor_project(tmp_path, frames=3)
    report = project.ship("qnn", "decoder", "fp16")
    assert (report["verdict"], report["executed_by"].startswith("edgekiln-runner on the NPU")) == ("pass", True)
    texts = [json.loads(line) for line in (project / "results/samples/app.jsonl").read_text().splitlines()]
    assert [text["artifact"] for text in texts] == [
        " ".join(map(str, oracle(frame))) for frame in np.load(project / "evaluation.npy")
    ]
    binary = "results/runner/edgekiln-runner-qnn"
    assert "--onnxruntime" in project.run(binary, "--onnxruntime", "absent.so", APP, "socket", fails=True).stdout

    monkeypatch.setattr("edgekiln.host.served.Served.predict", lambda self, frame: ([0, 0, 0], 1.0))
    with pytest.raises(KilnError, match="the gate failed"):
        project.build(APP, "measure")
    assert "where the artifact's scores give" in project.json("results/parity/app.json")["reasons"][0]


@pytest.mark.parametrize(
    ("target", "limits"),
    [
        pytest.param("qnn", {"fp16": 2e-3, "w8a16": 0.01}, marks=qnn),
        pytest.param("qnn", {"w8a8": 0.06}, marks=qnn),
        pytest.param("coreai", {"fp32": 1e-5, "fp16": 2e-3}, marks=coreai),
    ],
)
def test_each_operator_gives_what_torch_gives_or_is_named(tmp_path, target, limits):
    output = printed(Project(tmp_path), sys.executable, ROOT / "tests/vendor_operators.py", target, *limits)
    for recipe, errors in json.loads(output.splitlines()[-1]).items():
        assert "refuses op erfinv in the model's own forward" in errors.pop("x.erfinv()")
        assert {each: error for each, error in errors.items() if isinstance(error, str) or error > limits[recipe]} == {}


def test_without_its_extra_a_target_is_named_and_the_others_build(built, monkeypatch):
    version = workflow.installed_version
    monkeypatch.setattr(workflow, "installed_version", lambda name: "absent" if "qnn" in name else version(name))
    built.set("releases.npu", {"target": "qnn", "graphs": ["encoder_static"]})
    said = built.snakemake(fails=True).stdout
    assert "apple: PASS" in said and "the release npu was left out" in said and "glibc 2.35" in said
    built.snakemake("results/release/apple")
    assert "edgekiln[qnn]" in built.snakemake("results/release/npu", fails=True).stdout


@given(st.integers(0, 99))
def test_divisors_leave_the_function_as_it_was(seed):
    generator = torch.Generator().manual_seed(seed)
    first, second, last, head = (
        torch.randn(shape, generator=generator) for shape in ((6, 3, 3, 3), (6, 3, 1, 1), (6, 6, 1, 1), (2, 6))
    )

    def forward(x):
        stream = nn.functional.conv2d(x, first, head[0]).relu()
        stream = stream + nn.functional.conv2d(nn.functional.conv2d(stream, second, groups=2).tanh(), last)
        return {"y": nn.functional.linear(nn.functional.max_pool2d(stream, 2).mean((2, 3)), head)}

    x = torch.randn(1, 3, 6, 6, generator=generator)
    graph = trace(nn.Module(), lambda _: Part(forward, {"x": x.clone()}), 1, host_lookup=False)
    function = Function(graph, Constants(graph, None, {}))
    (group,) = groups([function])  # The tanh lets none through.
    changed = divided(function, dict.fromkeys(group, packed(torch.rand(6, generator=generator).numpy() + 0.1)))
    known = {name: torch.from_numpy(values) for name, values in changed.constants.items()} | {"x": x}
    assert any(not np.array_equal(values, function.constants[name]) for name, values in changed.constants.items())
    assert tiny.rel_l2(evaluate(changed.body, known, [graph.outputs["y"]])[graph.outputs["y"]], forward(x)["y"]) < 1e-5


@given(st.lists(st.tuples(st.sampled_from(["L8", "L16", "L32"]), st.booleans())), st.integers(1, 9))
def test_a_bound_on_the_samples_keeps_every_edge_and_reaches_every_function_that_it_can(kinds, most):
    trials = [Trial(str(index), function, None, None, edge) for index, (function, edge) in enumerate(kinds)]
    samples, kept = ([trial for trial in each if not trial.edge] for each in (trials, bounded(trials, most)))
    assert len(bounded(trials, most)) - len(kept) == len(trials) - len(samples)
    assert len(kept) == min(most, len(samples))
    assert len({trial.function for trial in kept}) == min(most, len({trial.function for trial in samples}))


@qnn
def test_the_compiler_that_pads_with_its_memory_sees_no_secret(tmp_path, monkeypatch):
    project, spy = owned.project(tmp_path), tmp_path / "spy"
    project.build("results/qnn/net_fp16.onnx")
    spy.mkdir()
    (spy / "sitecustomize.py").write_text(f"import os; open({str(spy / 'seen')!r}, 'w').write(str(os.environ))")
    monkeypatch.setenv("PYTHONPATH", str(spy))
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert project.build("results/qnn/net_fp16.onnx", "qnn_compile")
    seen = (spy / "seen").read_text()
    assert "PYTHONPATH" in seen and "hf_secret" not in seen


@coreai
def test_an_asset_with_composite_operators_is_the_same_twice(tmp_path):
    project, asset = owned.project(tmp_path), "results/coreai/net_fp32.aimodel"
    project.build(asset)
    before = contents(asset)
    assert b"layer_norm_" in before["main.mlirb"]
    assert project.build(asset, "coreai_convert") and contents(asset) == before
