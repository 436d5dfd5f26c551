"""ONNX files, against stock transformers, onnx's checker and onnxruntime's own quantizer."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tiny
from onnxruntime.quantization import quantize_dynamic
from projects import APP, Project, contents
from transformers import AutoModelForMaskedLM

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.release.verify import verify
from edgekiln.targets.onnx.build import link

FP32, INT8 = (f"results/onnx/encoder_{recipe}.onnx" for recipe in ("fp32", "int8"))
TEXTS = tiny.texts(7, (1, 30, 70))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    project = Project.tiny(tmp_path_factory.mktemp("onnx"), tiny.spiky_model())
    project.set("graphs.encoder", {"model": "tiny"})
    project.build(FP32)
    return project


@pytest.fixture
def project(converted, tmp_path):
    return converted.copy(tmp_path)


def run(path, text):
    ids = np.array([tiny.tokenizer()(text)["input_ids"]])
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return onnxruntime.InferenceSession(path).run(["last_hidden_state"], given)[0][0]


def test_fp32_takes_any_batch_and_length_up_to_the_models_limit(project):
    report = project.ship("onnx", "encoder", "fp32")
    assert (report["verdict"], report["executed_by"].split()[0]) == ("pass", "onnxruntime")
    onnx.checker.check_model(FP32, full_check=True)
    for value in (*onnx.load(FP32).graph.input, *onnx.load(FP32).graph.output):
        assert [size.dim_param for size in value.type.tensor_type.shape.dim[:2]] == ["batch", "length"]
    host = edgekiln.host.load(APP)
    for text, batched in zip(TEXTS, host.encode_batch(TEXTS), strict=True):
        assert tiny.rel_l2(batched, tiny.output(tiny.spiky_model(), text)) < 1e-5
        assert tiny.rel_l2(host.encode(text), batched) < 1e-5
    with pytest.raises(KilnError, match="81 tokens, and this release takes 1 to 80"):
        host.encode_ids([5] * 81)
    script = f"import sys, edgekiln.host as h; h.load('{APP}').encode('w1'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_int8_passes_where_the_plain_recipe_fails(project):
    project.set("graphs.encoder.onnx.metadata", {"language": "日本語"})
    report = project.ship("onnx", "encoder", "int8")
    assert report["verdict"] == "pass"
    assert report["graphs"]["encoder"]["size"]["size_ratio"] < 0.6
    assert platform.machine() in report["cpu"] or sys.platform == "darwin"
    assert tiny.rel_l2(run(INT8, TEXTS[1]), tiny.output(tiny.spiky_model(), TEXTS[1])) < 0.05
    onnx.checker.check_model(INT8, full_check=True)
    assert {"language": "日本語", "edgekiln.recipe": "int8"}.items() <= {
        p.key: p.value for p in onnx.load(INT8).metadata_props
    }.items()
    assert len(list(verify(Path(APP)))) == 3

    released = contents(APP)
    project.set("graphs.encoder.quantization", "plain")
    report = project.ship("onnx", "encoder", "int8")
    assert (report["verdict"], contents(APP)) == ("fail", released)
    assert "diverges is quantization" in report["reasons"][0]
    model = onnx.load(FP32)
    folded = onnxruntime.SessionOptions()
    folded.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    folded.optimized_model_filepath = "folded.onnx"
    onnxruntime.InferenceSession(model.SerializeToString(), folded)
    quantize_dynamic(onnx.load("folded.onnx"), "theirs.onnx", ["MatMul"])
    assert tiny.rel_l2(run(INT8, TEXTS[1]), run("theirs.onnx", TEXTS[1])) < 1e-3


@pytest.mark.parametrize("limit", [0.5, 0.02])
def test_no_integer_product_can_saturate_and_the_simulation_holds(project, limit):
    shutil.copy(project / "data/evaluation.txt", project / "data/calibration.txt")
    project.write("data/evaluation.txt", "\n".join(tiny.texts(3)))
    report = project.ship("onnx", "encoder", "int8", gates={"rel_l2_mean": limit})
    graph = onnx.load(INT8).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = [stored[node.input[1]] for node in graph.node if node.op_type == "MatMulInteger"]
    assert weights
    assert all(w.dtype == np.uint8 or 255 * np.abs(w[::2].astype(int) + w[1::2]).max() < 2**15 for w in weights)
    attempts = project.json("results/quantization/onnx/encoder_int8.json")["attempts"]
    simulated = [attempt["metrics"]["rel_l2_mean"] for attempt in attempts if attempt["met"]][-1]
    assert 0.6 < report["metrics"]["rel_l2_mean"] / simulated < 1.3


def test_smoothing_rescues_outliers_and_adds_nothing_after_a_layer_with_a_bias(project):
    project.build(INT8)
    decided, errors, sums = project.json("results/quantization/onnx/encoder_int8.json"), [], []
    ranked = project.json("results/sensitivity/tiny.json")["layers"]
    project.set("graphs.encoder.quantization.pin", "pinned.json")
    for smooths in (False, True):
        for name, layer in decided["layers"].items():
            treatment = "smoothed7" if layer["kind"] == "linear" else "float"
            smoothing = ranked[name].get("smoothing") if smooths else None
            layer |= {"treatment": treatment, "float_channels": [], "smoothing": smoothing}
        project.write("pinned.json", json.dumps(decided))
        project.build(INT8)
        errors.append(tiny.rel_l2(run(INT8, TEXTS[1]), tiny.output(tiny.spiky_model(), TEXTS[1])))
        graph = onnx.load(INT8).graph
        stored = {tensor.name for tensor in graph.initializer}
        sums.append(sum(node.op_type == "Add" and not set(node.input) <= stored for node in graph.node))
    assert errors[1] < min(errors[0] / 2, 0.1)
    assert sums[0] == sums[1]


def test_a_table_of_twelve_bits_is_many_times_finer_than_one_of_eight(project):
    project.set("graphs.encoder", {"model": "tiny"})
    project.build(INT8)
    decided, outputs = project.json("results/quantization/onnx/encoder_int8.json"), []
    project.set("graphs.encoder.quantization.pin", "pinned.json")
    for treatment in ("float", "int12", "channelwise"):
        for layer in decided["layers"].values():
            layer |= {"treatment": treatment if layer["kind"] == "lookup" else "float", "float_channels": []}
        project.write("pinned.json", json.dumps(decided))
        project.build(INT8)
        outputs.append(run(INT8, TEXTS[1]))
    assert 0 < 8 * tiny.rel_l2(outputs[1], outputs[0]) < tiny.rel_l2(outputs[2], outputs[0])


def test_a_new_checkpoint_is_only_linked_and_another_folder_gives_the_same_bytes(project, tmp_path_factory):
    project.build(INT8)
    other = Project.tiny(tmp_path_factory.mktemp("other"), tiny.spiky_model())
    other.set("graphs.encoder", {"model": "tiny"})
    other.snakemake(INT8)
    for path in ("results/graphs/encoder/dynamic.pt2", INT8):
        assert contents(other / path) == contents(path)
        assert b"site-packages" not in contents(path)
    tiny.save_source(project / "source", tiny.spiky_model(seed=1))
    assert project.build(FP32) == {"results/weights/tiny/model.safetensors", FP32}


@pytest.mark.parametrize("how", ["asked for", "too large"])
def test_external_data_is_the_same_twice_and_moves_with_the_release(project, monkeypatch, tmp_path_factory, how):
    if how == "asked for":
        project.set("graphs.encoder.onnx.external_data", True)
    else:
        monkeypatch.setattr(link, "_INLINE_BYTES", 10_000)
        project.set("graphs.encoder.onnx.metadata", {"new": "key"})
    report = project.ship("onnx", "encoder", "fp32")
    assert list(report["artifacts"]) == [FP32, f"{FP32}.data"]
    first = contents("results/onnx")
    assert len(first["encoder_fp32.onnx"]) < len(first["encoder_fp32.onnx.data"]) / 4
    for forgotten in (".edgekiln", "results/onnx/encoder_fp32.onnx"):
        subprocess.run(["rm", "-r", forgotten], check=True)
    assert FP32 in project.build(FP32)
    assert contents("results/onnx") == first
    moved = Path(shutil.move(APP, tmp_path_factory.mktemp("moved")))
    assert tiny.rel_l2(edgekiln.host.load(moved).encode(TEXTS[1]), tiny.output(tiny.spiky_model(), TEXTS[1])) < 1e-5
    (moved / "encoder_fp32.onnx.data").write_bytes(b"")
    with pytest.raises(KilnError, match=r"changed: encoder_fp32\.onnx\.data"):
        list(verify(moved))


def test_an_older_runtime_gets_a_file_that_it_can_load(tmp_path):
    project = Project.tiny(tmp_path, tiny.model(auto=AutoModelForMaskedLM, num_hidden_layers=1))
    project.set("models.tiny.head", "masked-lm")  # Its output layer is tied to its table.
    project.set("graphs.encoder_static.onnx", {"opset": 13})
    report = project.ship("onnx", "encoder_static", "int8", gates={"label_agreement": 0.9})
    assert (report["verdict"], list(report["functions"])) == ("pass", ["L8", "L16"])
    assert report["graphs"]["encoder_static"]["needs"] == {
        "opset": 13,
        "ir_version": 7,
        "oldest_runtime": "onnxruntime 1.15",
    }
    model = onnx.load("results/onnx/encoder_static_int8.onnx")
    assert (model.ir_version, [(each.domain, each.version) for each in model.opset_import]) == (7, [("", 13)])
    onnx.checker.check_model(model, full_check=True)


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("onnx", {"ir_version": 7}, "opset 18 needs IR version 8. Set `opset: 14`"),
        ("onnx", {"opset": 9}, "greater than or equal to 13"),
        ("max_length", 81, "takes a length of 80 at most"),
    ],
)
def test_what_cannot_be_met_is_refused_at_build_time(project, setting, value, message):
    project.set(f"graphs.encoder.{setting}", value)
    with pytest.raises(KilnError, match=message):
        project.build(FP32)


def test_an_operator_that_the_opset_lacks_is_refused(tmp_path):
    project = Project.tiny(tmp_path)
    project.use_own_encoder("return x * (mask & 1)[..., None]")
    project.set("graphs.encoder", {"model": "tiny", "onnx": {"opset": 17}})
    with pytest.raises(KilnError, match=r"cannot be written in opset 17 \(.*BitwiseAnd"):
        project.build(FP32)


def test_a_length_that_is_baked_in_is_refused_or_fails_the_gate(tmp_path):
    project = Project.tiny(tmp_path)
    project.set("graphs.encoder", {"model": "tiny"})
    project.use_own_encoder("return x / int(x.shape[1])")
    with pytest.raises(KilnError, match="it fixes the length"):
        project.build(FP32)
    project.use_own_encoder("return self.fc(x) if x.shape[1] > 4 else x")
    report = project.ship("onnx", "encoder", "fp32")
    assert report["verdict"] == "fail"
    assert "diverges is conversion" in report["reasons"][0]
    assert "module table" not in report["reasons"][0]
    assert "rel_l2_max" in report["reasons"][1]


@pytest.mark.parametrize(
    ("gates", "reason"),
    [
        ({"size_ratio": 0.1}, "has size_ratio 0."),
        ({"size_mb": 0.001}, "above the limit of 0.001"),
        ({"speedup": 1e6}, "To time it again: snakemake"),
        ({"latency_ms": 0}, "above the limit of 0 in forward"),
    ],
)
def test_size_and_speed_can_be_gated(project, gates, reason):
    report = project.ship("onnx", "encoder", "int8", gates=gates)
    assert report["verdict"] == "fail"
    assert reason in report["reasons"][0]


def test_no_time_reaches_a_passing_result(project, monkeypatch):
    gates = {"speedup": 1e-6, "size_ratio": 1}
    assert project.ship("onnx", "encoder", "int8", gates=gates)["verdict"] == "pass"
    before = contents("results")
    assert project.json("logs/latency/app.json")["graphs"]["encoder"]["forward"]["fp32_ms"] > 0
    for forgotten in (".edgekiln", "results/costs"):
        shutil.rmtree(forgotten)
    assert "results/costs/app.json" in project.build("results/costs/app.json")
    assert contents("results") == before
    monkeypatch.setattr("edgekiln.pipeline.releases.cpu", lambda: "another processor")
    assert "results/costs/app.json" in project.build("results/costs/app.json")
