"""Models that write text, against transformers' own `generate`."""

import json
import shutil
from pathlib import Path

import coremltools
import generators
import pytest
import tiny
import torch
from projects import APP, ROOT, Project

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.host.generation.decoding import Cache
from edgekiln.host.generation.writing import TruncatedOutput
from edgekiln.release.verify import verify

TEXTS = tiny.texts(9, (1, 6, 7, 13))


def generated(model, text, count, **settings):
    ids = torch.tensor([tiny.tokenizer()(text)["input_ids"]])
    output = model.generate(ids, max_new_tokens=count, do_sample=False, use_cache=False, **settings)[0]
    return tiny.tokenizer().decode(
        [t for t in output[1 if model.config.is_encoder_decoder else ids.shape[1] :] if t != 2],
        skip_special_tokens=True,
    )


def ship_both(project, target, encoder, decoder, **settings):
    return project.ship(target, "decoder", decoder, graphs={"encoder": encoder, "decoder": decoder}, **settings)


@pytest.mark.parametrize(("kind", "target"), [("llama", "coreml"), ("llama", "onnx"), ("gpt2", "coreml")])
def test_a_causal_model_continues_as_transformers_does(tmp_path, kind, target):
    model = generators.causal_model(kind)
    project = generators.causal_project(tmp_path, model)
    report = project.ship(target, "decoder", "fp32")
    assert (report["verdict"], list(report["functions"])) == ("pass", ["L1", "L8"])
    assert "plain converter" not in project.said
    host = edgekiln.host.load(APP)
    assert [host.generate(text, max_new_tokens=8) for text in TEXTS] == [generated(model, text, 8) for text in TEXTS]
    assert len(list(verify(Path(APP)))) > 3


def test_a_full_cache_is_an_error_unless_truncation_was_asked_for(tmp_path):
    model = generators.causal_model()
    project = generators.causal_project(tmp_path, model)
    project.set("models.tiny.generation.bans", [{"forbid": [2]}])
    project.ship("coreml", "decoder", "fp32")
    host, whole = edgekiln.host.load(APP), generated(model, TEXTS[3], 10, suppress_tokens=[2])
    assert host.generate(TEXTS[3], max_new_tokens=10) == whole  # 15 tokens and 9 of these fill the 24 slots.
    with pytest.raises(KilnError, match="fills the cache of 24 after 10 tokens"):
        host.generate(TEXTS[3], max_new_tokens=11)
    with pytest.raises(KilnError, match="has 25 tokens"):
        host.generate("w1 " * 23)
    project.set("graphs.decoder.truncate", True)
    project.ship("coreml", "decoder", "fp32")
    with pytest.warns(TruncatedOutput):
        assert edgekiln.host.load(APP).generate(TEXTS[3]) == whole


def test_a_chat_template_and_gpt2s_own_linear_layers_in_int8(tmp_path):
    model = generators.causal_model("gpt2")
    project = generators.causal_project(tmp_path, model)
    project.write(
        "source/chat_template.jinja", "w3 {{ messages[0].content }}{% if add_generation_prompt %} w4{% endif %}"
    )
    project.set("models.tiny.generation.chat", True)
    report = project.ship("coreml", "decoder", "int8", gates={"label_agreement": 0.9})
    assert report["verdict"] == "pass"
    assert report["graphs"]["decoder"]["treatments"]["untouched"] < 0.1
    assert edgekiln.host.load(APP).prompt("w1") == [7, 5, 8]


@pytest.mark.parametrize("fault", ["not cleared", "last slot"])
def test_a_fault_in_the_cache_fails(tmp_path, monkeypatch, fault):
    write = Cache.write

    def short_write(cache, keys, values, count):
        write(cache, keys, values * (cache.length < 22), count)

    def leaky_clear(cache):
        cache.length = 0
        cache.keys[:, :, -1] += 1e4  # Enough to come through the mask.

    monkeypatch.setattr(Cache, *(("write", short_write) if fault == "last slot" else ("clear", leaky_clear)))
    report = generators.causal_project(tmp_path, generators.causal_model()).ship("coreml", "decoder", "fp32")
    assert report["verdict"] == "fail"


@pytest.mark.parametrize(("kind", "target"), [("t5", "coreml"), ("t5", "onnx"), ("bart", "coreml")])
def test_an_encoder_decoder_translates_as_transformers_does(tmp_path, kind, target):
    model = generators.seq2seq_model(kind)
    project = generators.seq2seq_project(tmp_path, model)
    project.set(
        "models.tiny.generation", {"prefix": "w7 ", "bans": [{"forbid": [0, 1, 2]}, {"after": [23], "forbid": [23]}]}
    )
    rows = [
        {
            "text": text,
            "reference": generated(model, f"w7 {text}", 16, bad_words_ids=[[0], [1], [23, 23]], suppress_tokens=[2]),
        }
        for text in TEXTS
    ]
    project.write("data/evaluation.jsonl", "\n".join(map(json.dumps, rows)))
    project.set("models.tiny.evaluation", "data/evaluation.jsonl")
    project.write("data/calibration.txt", "w1 w2 w3")
    report = ship_both(project, target, "fp32", "fp32")
    assert (report["verdict"], report["metrics"]["chrf"], report["metrics"]["empty_outputs"]) == ("pass", 100, 0)
    listed = [json.loads(line) for line in Path("results/samples/app.jsonl").read_text().splitlines()]
    assert [row["artifact"] for row in listed] == [row["reference"] for row in rows]
    assert edgekiln.host.load(APP).generate(TEXTS[1], max_new_tokens=16) == rows[1]["reference"]
    assert project.json(f"logs/latency/{target}/decoder_fp32+encoder_fp32.json")["encoder_ms"] > 0

    project.write("data/evaluation.jsonl", json.dumps(rows[0] | {"reference": "quite other text"}))
    assert "has chrf" in ship_both(project, target, "fp32", "fp32")["reasons"][-1]


def test_the_search_keeps_a_translators_tokens_for_the_sake_of_its_chrf(tmp_path):
    model = generators.seq2seq_model()
    rows = model.lm_head.weight.data  # With pairs of like tokens, a rounding can change the choice.
    rows[5::2] = rows[4:-1:2] + 0.02 * rows[5::2]
    project, path = generators.seq2seq_project(tmp_path, model), "results/quantization/onnx/decoder_int8.json"
    gates = {"label_agreement": 0, "rel_l2_mean": 9, "chrf_drop": 0.1}
    project.set("releases.app", {"target": "onnx", "graphs": {"encoder": "fp32", "decoder": "int8"}, "gates": gates})
    project.set("models.tiny.calibration", "data/calibration.jsonl")

    def attempts(**more):
        lines = (json.dumps({"text": text} | more) for text in tiny.texts(0, [3, 6, 9, 12] * 4))
        project.write("data/calibration.jsonl", "\n".join(lines))
        project.build(path)
        return project.json(path)["attempts"]

    (unguarded,) = attempts()
    assert unguarded["metrics"]["label_agreement"] < 1
    met = [attempt["metrics"] for attempt in attempts(reference="w1 w2") if attempt["met"]]
    assert (met[-1]["label_agreement"], met[-1]["chrf_drop"]) == (1, 0)


@pytest.mark.parametrize(("kind", "recipe"), [("t5", "int8"), ("modernbert", "fp32")])
def test_an_encoder_as_one_function_with_enumerated_shapes(tmp_path, kind, recipe):
    is_t5 = kind == "t5"
    project = generators.seq2seq_project(tmp_path, generators.seq2seq_model()) if is_t5 else Project.tiny(tmp_path)
    graph = {"model": "tiny", "buckets": [4, 8, 16], "embedding": "graph", "coreml": {"shapes": "enumerated"}}
    project.set("graphs.encoder", graph)
    report = project.ship("coreml", "encoder", recipe)
    assert (report["verdict"], list(report["functions"])) == ("pass", ["L4", "L8", "L16"]), report["reasons"]
    package = f"{APP}/encoder_{recipe}.mlpackage"
    (function,) = coremltools.utils.load_spec(package).description.functions
    for given in function.input:
        assert [list(each.shape) for each in given.type.multiArrayType.enumeratedShapes.shapes] == [
            [1, 4],
            [1, 8],
            [1, 16],
        ]
    functions = project.json(f"{APP}/manifest.json")["graphs"]["encoder"]["functions"]
    shapes = [output["shape"] for each in functions.values() for output in list(each["outputs"].values())[:1]]
    assert shapes == [[2, 2, length, 8] if is_t5 else [1, length, 32] for length in (4, 8, 16)]
    assert [given.name for given in function.input] == ["input_ids", "attention_mask"]
    assert (b"constexpr" in Path(package, "Data/com.apple.CoreML/model.mlmodel").read_bytes()) == is_t5


@pytest.mark.parametrize("route", ["link", "plain"])
def test_a_residual_stream_beyond_fp16_is_rescaled_and_the_report_says_so(tmp_path, route):
    model = generators.seq2seq_model()
    with torch.no_grad():
        layer = model.encoder.block[0].layer[1].DenseReluDense
        layer.wi.weight *= 300
        layer.wo.weight *= 250
    project = generators.seq2seq_project(tmp_path, model)
    project.set("graphs.encoder", {"model": "tiny", "buckets": [16], "coreml": {"route": route}})
    report = project.ship("coreml", "encoder", "fp16")
    assert project.json("results/calibration/tiny.json")["measurements"]["encoder.final_layer_norm"]["absmax"] > 1.5e5
    assert report["verdict"] == "pass"
    assert report["graphs"]["encoder"]["rescaled"]["encoder.final_layer_norm"] >= 32
    assert report["graphs"]["encoder"]["rewritten"]["metrics"]["rel_l2_max"] < 1e-4


def test_the_custom_translator_goes_through_snakemake_with_two_recipes(tmp_path):
    project = Project(
        shutil.copytree(
            ROOT / "examples/custom-translator", tmp_path / "own", ignore=shutil.ignore_patterns("runs", "results")
        )
    )
    project.run("python", "train.py", "51")
    project.write("data/evaluation.jsonl", '{"text": "sun moon"}\n{"text": "one two three four five six tree"}')
    project.write("data/calibration.jsonl", '{"text": "rain fire water"}')
    project.set("releases", {"apple": {"target": "coreml", "graphs": {"encoder": "fp16", "decoder": "fp32"}}})
    assert "a step" in project.snakemake().stdout
    graphs = project.json("results/release/apple/manifest.json")["graphs"]
    assert graphs["decoder"]["functions"]["L1"]["inputs"]["cross_keys"]["shape"] == [2, 4, 12 + 2, 16]
    assert project.json("results/parity/apple.json")["graphs"]["decoder"]["gates"]["rel_l2_mean"] == 0.01


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("releases.app", {"target": "onnx", "graphs": {"decoder": "fp32"}}, "runs on the output of 'encoder'"),
        ("graphs.other", {"model": "tiny"}, "Name one under `encoder`"),
        ("graphs.encoder.buckets", [], "Add `buckets` or `max_length`"),
        ("graphs.encoder.cache_length", 8, "part encoder has no `cache_length`"),
        ("graphs.decoder.buckets", [4], "one token at a time"),
        ("graphs.decoder.cache_length", 41, "40 positions at most"),
        ("models.tiny.generation.bans", [{"forbid": [57]}], "the vocabulary has 57"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, key, value, message):
    project = generators.seq2seq_project(tmp_path, generators.seq2seq_model("bart"))
    project.set(key, value)
    with pytest.raises(KilnError, match=message):
        project.build(
            "results/graphs/decoder/L4.graph" if key == "graphs.decoder.buckets" else "results/host/decoder_fp32"
        )
