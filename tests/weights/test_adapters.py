"""Merged weights against stock peft's unmerged forward pass."""

import copy
import json
from pathlib import Path

import peft
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import WEIGHTS, Project, contents
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForMaskedLM, AutoModelForTokenClassification

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.weights.adapters.attach import AdapterFiles
from edgekiln.weights.adapters.merge import merge
from edgekiln.weights.checkpoints.average import average
from edgekiln.weights.checkpoints.read import Reading
from edgekiln.weights.layout import Layout
from edgekiln.weights.modules import fill, variant_of
from edgekiln.weights.tensor_file import Weights

TENSORS, CONFIG = Path("adapter/adapter_model.safetensors"), Path("adapter/adapter_config.json")
TEXT = "w1 w7 w3 w9"
QV = ["query", "value"]


@torch.no_grad()
def adapt(model, folder="adapter", seed=0, **options):
    """With alpha != r and a non-zero B."""
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**{"r": 4, "lora_alpha": 12} | options))
    generator = torch.Generator().manual_seed(seed)
    for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
        parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def merged(base, shipped=None, files=None):
    """`shipped`, filled from the merged file after a save and reload."""
    torch.save(base.state_dict(), "base.pt")
    layout = Layout(variants=[variant_of(base)], base_prefix=getattr(base, "base_model_prefix", ""))
    average([Path("base.pt")], layout, Reading(), Path("base.safetensors"))
    before, shipped = contents("base.safetensors"), copy.deepcopy(shipped or base).float()
    out = Path("merged.safetensors")
    merge(
        copy.deepcopy(shipped),
        Weights(Path("base.safetensors")),
        files or AdapterFiles(TENSORS, CONFIG, None),
        out,
    )
    assert contents("base.safetensors") == before
    return fill(shipped, Weights(out))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bert", {"target_modules": QV, "lora_dropout": 0.5}),
        ("bert", {"target_modules": QV, "use_rslora": True}),
        ("bert", {"target_modules": QV, "use_dora": True}),
        (
            "bert",
            {"target_modules": QV, "rank_pattern": {"value": 2}, "alpha_pattern": {"layer.1.*query": 3}},
        ),
        ("bert", {"target_modules": QV, "lora_bias": True}),
        ("bert", {"target_modules": QV, "bias": "all"}),
        ("bert", {"target_modules": QV, "layers_to_transform": [1], "modules_to_save": ["LayerNorm"]}),
        ("bert", {"target_modules": ["word_embeddings"]}),
        (
            "gpt2",
            {"target_modules": ["attn.c_proj"]},
        ),  # A square Conv1D, where a missed transpose still fits.
        ("gpt2", {"target_modules": ["c_attn", "c_fc"]}),
    ],
)
def test_merged_equals_attached(kind, options):
    base = tiny.model(kind)
    expected = tiny.output(adapt(base, **options), TEXT)
    assert tiny.rel_l2(tiny.output(merged(base), TEXT), expected) < 1e-5
    assert tiny.rel_l2(tiny.output(base, TEXT), expected) > 1e-3


def test_a_head_that_the_base_lacks_is_carried_over():
    base, tagger = tiny.model("bert"), tiny.model("bert", AutoModelForTokenClassification, num_labels=3)
    tagger.bert.load_state_dict(base.state_dict(), strict=False)
    adapted = adapt(tagger, target_modules=QV, task_type="TOKEN_CLS")
    assert tiny.rel_l2(tiny.output(merged(base, tagger), TEXT), tiny.output(adapted, TEXT)) < 1e-5
    headless = merged(base)
    assert tiny.rel_l2(tiny.output(headless, TEXT), tiny.output(adapted.bert, TEXT)) < 1e-5
    assert load_file("merged.safetensors")["classifier.weight"].equal(adapted.classifier.weight)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_an_adapter_on_a_tied_embedding_is_untied():
    base = tiny.model("bert", AutoModelForMaskedLM)
    adapted = adapt(base, target_modules=["word_embeddings"])
    assert tiny.rel_l2(tiny.output(merged(base), TEXT), tiny.output(adapted, TEXT)) < 1e-5
    assert tiny.rel_l2(tiny.output(merged(base, base.bert), TEXT), tiny.output(adapted.bert, TEXT)) < 1e-5
    saved = load_file("merged.safetensors")
    assert saved["cls.predictions.decoder.weight"].equal(base.cls.predictions.decoder.weight)
    assert not saved["bert.embeddings.word_embeddings.weight"].equal(saved["cls.predictions.decoder.weight"])


def bare(tensors, alpha):
    save_file(tensors, "bare.safetensors")
    return AdapterFiles(Path("bare.safetensors"), None, alpha)


def test_a_small_delta_survives_a_bf16_weight():
    base = nn.ModuleDict({"fc": nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)})
    nn.init.ones_(base["fc"].weight)
    files = bare({"fc.lora_A": torch.tensor([[0.01]]), "fc.lora_B": torch.tensor([[0.05]])}, alpha=2)
    assert merged(base, files=files)["fc"].weight.item() == pytest.approx(1.001, abs=1e-7)


@settings(max_examples=10)
@given(st.integers(1, 5), st.integers(1, 5), st.floats(0.5, 64), st.sampled_from([0.0, 1.0]))
def test_a_bare_file_adds_alpha_over_r_times_b_a(rank, other_rank, alpha, size):
    torch.manual_seed(rank)
    base = nn.ModuleDict(
        {"fc": nn.Linear(3, 4), "deep": nn.ModuleDict({"fc": nn.Linear(4, 4)}), "out": nn.Linear(4, 2)}
    )
    expected, tensors = dict(base.state_dict()), {"out.bias": torch.ones(2)}
    for name, r in (("fc", rank), ("deep.fc", other_rank)):
        a, b = torch.randn(r, base.get_submodule(name).in_features), size * torch.randn(4, r)
        tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        expected[f"{name}.weight"] = expected[f"{name}.weight"] + alpha / r * b @ a
    result = merged(base, files=bare(tensors, alpha)).state_dict()
    torch.testing.assert_close(dict(result), expected | {"out.bias": torch.ones(2)}, atol=1e-4, rtol=1e-5)


def edit_tensors(change):
    save_file({name: tensor.clone() for name, tensor in change(load_file(TENSORS)).items()}, TENSORS)


def edit_config(**changes):
    CONFIG.write_text(json.dumps(json.loads(CONFIG.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: edit_config(target_modules=["nowhere"]), "does not fit the model"),
        (lambda: edit_config(target_modules=["query"]), "no place for .*value.lora_A"),
        (lambda: edit_config(target_modules=[*QV, "key"]), "lacks .*key.lora_A"),
        (lambda: edit_config(r=8), "does not fit the model"),
        (
            lambda: edit_config(init_lora_weights="pissa_niter_4"),
            "fits only the base that its initialisation",
        ),
        (lambda: edit_tensors(lambda t: t | {"stray.weight": torch.ones(1)}), "no place for stray.weight"),
        (lambda: edit_tensors(lambda t: {n: v * torch.nan for n, v in t.items()}), "NaN"),
        (lambda: TENSORS.write_bytes(b"12345678"), "is incomplete"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(damage, message):
    base = tiny.model("bert")
    adapt(base, target_modules=QV)
    damage()
    with pytest.raises(KilnError, match=f"adapter/adapter_.*{message}"):
        merged(base)


def test_a_bare_file_needs_its_alpha():
    with pytest.raises(KilnError, match="does not store alpha"):
        merged(tiny.model("bert"), files=bare({"a.lora_A": torch.ones(1, 1)}, alpha=None))


def test_two_adapters_share_the_backbone_and_graphs_and_nothing_else(tmp_path):
    tagger = tiny.model("bert", AutoModelForTokenClassification, num_labels=3)
    project, adapted = Project.tiny(tmp_path, tagger.bert), {}
    for seed, name in enumerate(("dates", "money")):
        adapted[name] = adapt(tagger, name, seed, target_modules=QV, task_type="TOKEN_CLS")
        labels = ["O", f"B-{name}", f"I-{name}"]
        project.set(
            f"models.{name}",
            {"source": "source", "adapter": name, "head": "token-classification", "labels": labels},
        )
        project.set(f"graphs.{name}", {"model": name, "buckets": [16], "embedding": "graph"})
    project.set("releases.apple.graphs", {"dates": "fp32", "money": "fp32"})
    built = project.build()
    for shared in ("backbones/", "/L16.graph", "programs/"):
        assert sum(shared in output for output in built) == 1
    for name, model in adapted.items():
        host, expected = edgekiln.host.load("results/release/apple", name), tiny.output(model, TEXT)
        assert tiny.rel_l2(host.encode(TEXT), expected) < 1e-5
        labels = ["O", f"B-{name}", f"I-{name}"]
        assert [token["label"] for token in host.labels(TEXT)] == [labels[i] for i in expected.argmax(-1)[1:-1]]

    adapt(tagger, "money", seed=7, target_modules=QV, task_type="TOKEN_CLS")
    assert project.build() == {
        "results/weights/money/model.safetensors",
        "results/coreml/money_fp32.mlpackage",
        "results/comparisons/apple.json",
        "results/diagnoses/apple/money.json",
        "results/measurements/coreml/money_fp32.json",
        "results/parity/apple.json",
        "results/release/apple",
    }


def test_parity_catches_a_wrong_merge_because_its_reference_is_unmerged(project, monkeypatch):
    adapt(tiny.overflowing_model(), target_modules=["Wo"])
    project.set("models.tiny.adapter", "adapter")
    monkeypatch.setattr("edgekiln.weights.adapters.merge._merge_layers", lambda tuned, file: tuned.unload() and 0)
    with pytest.raises(KilnError, match="the gate failed"):
        project.build()
    assert "diverges is merge" in project.json("results/parity/apple.json")["reasons"][0]


def test_the_trainable_tensors_of_a_live_model_bring_their_head_or_are_refused():
    base = tiny.model("bert", AutoModelForTokenClassification)
    adapted = adapt(base, target_modules=QV, task_type="TOKEN_CLS")
    trained = {name: parameter.data for name, parameter in adapted.named_parameters() if parameter.requires_grad}
    assert tiny.rel_l2(tiny.output(merged(base, files=bare(trained, 12)), TEXT), tiny.output(adapted, TEXT)) < 1e-5
    with pytest.raises(KilnError, match=r"no place for classifier\.out\.weight"):
        merged(base, files=bare(trained | {"classifier.out.weight": torch.ones(2)}, 12))


@pytest.mark.parametrize("named", ["adapter", str(TENSORS)])
def test_a_peft_folder_is_read_whole_and_only_by_its_own_names(project, named):
    adapted = adapt(tiny.overflowing_model(), target_modules=["Wqkv"], use_rslora=True)
    Path("adapter/adapter_model.v1.safetensors").write_bytes(b"an older save")
    project.set("models.tiny.adapter", named)
    project.build(WEIGHTS)
    assert tiny.rel_l2(tiny.output(fill(tiny.model(), Weights(Path(WEIGHTS))), TEXT), tiny.output(adapted, TEXT)) < 1e-5


def test_a_shared_backbone_takes_checkpoints_with_the_head_of_any_of_its_models(tmp_path):
    tagger = tiny.model("bert", AutoModelForTokenClassification, num_labels=3)
    project = Project.tiny(tmp_path, tagger.bert)
    torch.save(tagger.state_dict(), "tagger.pt")
    adapt(tagger, target_modules=QV)
    shared = {"source": "source", "checkpoints": "tagger.pt", "adapter": "adapter"}
    project.set("models.tiny", shared)
    project.set("models.tagger", shared | {"head": "token-classification", "labels": ["a", "b", "c"]})
    project.build("results/weights/tagger/model.safetensors")
    assert load_file("results/weights/tagger/model.safetensors")["classifier.bias"].equal(tagger.classifier.bias)
