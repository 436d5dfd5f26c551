"""Each remedy that a failed gate offers is followed here, and the gate then passes. See also test_locate.py."""

import json
import shutil

import language_models as lm
import numpy as np
import owned
import peft
import pytest
import tiny

from edgekiln.errors import KilnError
from edgekiln.parity.measuring import setup
from edgekiln.targets.onnx.genai.run import GenaiRunner
from edgekiln.weights.quantized.treatments import Decisions, Layer


def follow(project, remedy, step, target, graph, recipe, **settings):
    """`step` does what the remedy says. It may give other settings for the release."""
    assert remedy in project.ship(target, graph, recipe, **settings)["reasons"][0]
    assert project.ship(target, graph, recipe, **step() or settings)["reasons"] == []


def with_an_outlier(net):
    """One channel is tiny, and the weights that read it dwarf the rest."""
    net.up.weight[0] /= 300
    net.up.bias[0] /= 300
    net.down.weight[:, 0] *= 300


def test_padding_that_leaks_goes_with_the_mask_or_with_onnx(tmp_path):
    project = owned.project(tmp_path, "return self.first(frames + frames.mean(1, keepdim=True))")

    def apply_the_mask():
        masked = "(frames * mask[..., None]).sum(1, keepdim=True) / mask.sum()"
        project.write("model.py", (project / "model.py").read_text().replace("frames.mean(1, keepdim=True)", masked))

    assert project.ship("onnx", "net", "fp32")["reasons"] == []
    follow(project, "apply the mask there, or use ONNX", apply_the_mask, "coreml", "net", "fp32")


def test_norm_scaling(tmp_path):
    project = owned.project(tmp_path, adjust=lambda net: net.down.weight.mul_(2000))
    project.set("graphs.net.norm_scaling", False)
    step = lambda: project.set("graphs.net.norm_scaling", True)  # noqa: E731
    follow(project, "Set `norm_scaling: true`", step, "coreml", "net", "fp16")


def test_a_sample_that_calibration_should_have_seen(tmp_path):
    project = owned.project(tmp_path, "return self.head(self.norm(self.first(frames)))")
    np.save("data/evaluation/loud.npy", 3000 * owned.frames(6))
    step = lambda: np.save("data/calibration/loud.npy", 3000 * owned.frames(7))  # noqa: E731
    follow(project, "add samples like this one to `calibration`", step, "coreml", "net", "fp16")


def test_the_search_in_place_of_the_plain_recipe_and_of_a_pin(tmp_path):
    project = owned.project(tmp_path, adjust=with_an_outlier)
    project.set("graphs.net.quantization", "plain")
    searching = lambda: project.set("graphs.net.quantization", "search")  # noqa: E731
    follow(project, "Set `quantization: search`", searching, "onnx", "net", "int8")
    decided = project.json("results/quantization/onnx/net_int8.json")
    coarse = {name: Layer.of("linear", layer["shape"], "integer7") for name, layer in decided["layers"].items()}
    Decisions(target="onnx", recipe="int8", method="search", layers=coarse).save(project / "coarse.json")
    project.set("graphs.net.quantization", {"pin": "coarse.json"})
    follow(project, "Remove `quantization.pin`", searching, "onnx", "net", "int8")


def test_a_search_that_never_saw_such_a_sample(tmp_path):
    def deaf_to_one_input(net):
        net.first.weight[:, 0] = 0

    project, loud = owned.project(tmp_path, adjust=deaf_to_one_input), np.eye(16, dtype="f")[0] * 300
    np.save("data/evaluation/loud.npy", owned.frames(6) + loud)
    step = lambda: np.save("data/calibration/loud.npy", owned.frames(7) + loud)  # noqa: E731
    follow(project, "add samples like this one to `calibration`", step, "onnx", "net", "int8")


def test_a_lower_margin_and_no_start_from(tmp_path):
    """Earlier decisions just meet the gate on the calibration samples, and miss it on the others."""
    project = owned.project(tmp_path)
    project.ship("onnx", "net", "int8")
    shutil.copy(decisions := "results/quantization/onnx/net_int8.json", "earlier.json")
    for file in (project / "data/evaluation").iterdir():
        np.save(file, np.load(file) * np.where(np.arange(16) == 3, 4, 1).astype("f"))
    gates = {"rel_l2_mean": 1.01 * project.json(decisions)["attempts"][0]["metrics"]["rel_l2_mean"]}
    project.set("graphs.net.quantization", {"start_from": "earlier.json", "margin": 1})
    assert "Remove `quantization.start_from`" in project.ship("onnx", "net", "int8", gates=gates)["reasons"][0]
    project.set("graphs.net.quantization", {"margin": 1})
    step = lambda: project.set("graphs.net.quantization", {"margin": 0.8})  # noqa: E731
    follow(project, "Lower `quantization.margin`", step, "onnx", "net", "int8", gates=gates)


def test_a_merge_by_peft(project, monkeypatch):
    config = peft.LoraConfig(r=2, target_modules=["Wqkv"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.overflowing_model(), config)
    adapted.save_pretrained("adapter")
    project.set("models.tiny.adapter", "adapter")
    monkeypatch.setattr("edgekiln.weights.adapters.merge._merge_layers", lambda tuned, file: tuned.unload() and 0)

    def merge_with_peft():
        tiny.save_source(project / "merged", adapted.merge_and_unload())
        project.set("models.tiny", {"source": "merged"})

    follow(project, "Merge the adapter with peft", merge_with_peft, "onnx", "encoder_static", "fp32")


def test_our_own_host_in_place_of_a_runtime(tmp_path, monkeypatch):
    project, run = lm.project(tmp_path, lm.model(num_hidden_layers=1)), GenaiRunner.run
    monkeypatch.setattr(GenaiRunner, "run", lambda *call: {name: 1.1 * y for name, y in run(*call).items()})
    follow(project, "Remove `runtime`", lambda: {"runtime": None}, "onnx", "decoder", "fp32", runtime="genai")


def test_a_diagnosis_that_breaks_fails_no_good_artifact_and_hides_no_bad_one(tmp_path, monkeypatch):
    project = owned.project(tmp_path)
    for name in ("stages", "_add_explanations"):
        monkeypatch.setattr(setup.Setup, name, lambda *_: 1 / 0)
    assert project.ship("coreml", "net", "fp16")["verdict"] == "pass"
    assert "above the limit" in project.ship("coreml", "net", "fp16", gates={"rel_l2_mean": 1e-6})["reasons"][0]


@pytest.mark.parametrize(
    ("gates", "message"),
    [({"label_agreement": 0.5}, "label_agreement"), ({"cer": 0.5}, "cer"), ({"latency_ms": 5}, "only emulated here")],
)
def test_a_gate_that_cannot_be_judged_stops_the_build_before_any_conversion(project, gates, message):
    project.set("releases.apple.gates", gates)
    with pytest.raises(KilnError, match=message):
        project.build()
    assert not {"trace", "coreml_convert"} & {job["step"] for job in project.jobs()}


def test_a_tokenizer_that_the_runtime_cannot_load_stops_the_build_before_the_rounding(tmp_path):
    project = lm.project(tmp_path, lm.model(num_hidden_layers=1))
    content = project.json("source/tokenizer.json") | {"normalizer": {"type": "StripAccents"}}
    project.write("source/tokenizer.json", json.dumps(content))
    with pytest.raises(KilnError, match="Remove `runtime`"):
        project.ship("executorch", "decoder", "int4", runtime="llm-runner")
    assert not (project / "results/int4").exists()
