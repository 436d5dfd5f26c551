"""Weights of stock models, through the real jobs, against from_pretrained."""

import shutil

import generators
import pytest
import scenes
import tiny
import torch
from projects import PARITY, RELEASE, WEIGHTS, Project
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM
from zoo import catalogue

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.store.hashes import file_md5


def test_a_sharded_source_with_old_names_and_a_tied_head_equals_from_pretrained(tmp_path):
    project = Project.tiny(tmp_path, model := tiny.model("bert", AutoModelForMaskedLM))
    (project / "source/model.safetensors").unlink()
    model.save_pretrained(project / "source", max_shard_size="20KB")
    for shard in (project / "source").glob("*.safetensors"):
        save_file({n.replace("Norm.weight", "Norm.gamma"): t.clone() for n, t in load_file(shard).items()}, shard)
    index = project / "source/model.safetensors.index.json"
    index.write_text(index.read_text().replace("Norm.weight", "Norm.gamma"))
    project.build(WEIGHTS)
    expected = dict(AutoModelForMaskedLM.from_pretrained(project / "source").named_parameters())
    torch.testing.assert_close(load_file(WEIGHTS), expected, rtol=0, atol=0)


def test_trainer_folders_bring_their_own_architecture_and_are_recorded(project):
    deeper = [tiny.model(auto=AutoModelForMaskedLM, seed=step, num_hidden_layers=3) for step in (500, 1000)]
    for step, model in zip((500, 1000), deeper, strict=True):
        model.save_pretrained(project / f"my run/checkpoint-{step}")
    project.set("models.tiny.checkpoints", {"glob": "my run/checkpoint-*", "average_last": 2})
    project.set("releases.apple.graphs.encoder_static", "fp32")
    project.build()
    with torch.no_grad():
        for one, other in zip(deeper[0].parameters(), deeper[1].parameters(), strict=True):
            one.lerp_(other, 0.5)
    assert tiny.rel_l2(edgekiln.host.load(RELEASE).encode("w1 w2"), tiny.output(deeper[0].model, "w1 w2")) < 1e-5
    used = project.json(f"{RELEASE}/manifest.json")["graphs"]["encoder_static"]["weights"]["checkpoints"]
    assert [(entry["name"], entry["step"]) for entry in used] == [
        ("checkpoint-500", 500),
        ("checkpoint-1000", 1000),
    ]
    assert used[1]["files"]["model.safetensors"] == file_md5(project / "my run/checkpoint-1000/model.safetensors")
    assert used == project.json("results/weights/tiny/provenance.json")["checkpoints"]


def test_a_head_without_weights_is_refused_and_never_left_random(project):
    project.set("models.tiny.head", "token-classification")
    with pytest.raises(KilnError, match=r"has no .*classifier\.weight"):
        project.build()
    assert not (project / PARITY).exists()


def test_a_source_without_a_tokenizer_is_refused(project):
    for file in (project / "source").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(KilnError, match="tokenizer"):
        project.build()


def test_a_training_config_changes_what_it_names_and_no_more(tmp_path):
    project = Project.tiny(tmp_path, tiny.model(hidden_activation="relu"))
    older_spelling = {"global_rope_theta": 5.0, "local_rope_theta": 3.0}
    trained = tiny.model(hidden_activation="relu", norm_eps=0.1, **older_spelling)
    config = {"model_type": "modernbert", "norm_eps": 0.1, "lr": 0.01} | older_spelling
    torch.save({"model": trained.state_dict(), "config": config}, "trained.pt")
    project.set("models.tiny.checkpoints", "trained.pt")
    project.set("releases.apple.graphs.encoder_static", "fp32")
    project.build()
    assert tiny.rel_l2(edgekiln.host.load(RELEASE).encode("w1 w2 w3"), tiny.output(trained, "w1 w2 w3")) < 1e-5


def test_a_tokenizer_saved_with_the_checkpoint_is_the_one_that_ships(project):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["kiln"])
    for saved in (tokenizer, tiny.model(vocab_size=len(tokenizer))):
        saved.save_pretrained("run/checkpoint-1")
    project.set("models.tiny.checkpoints", "run/checkpoint-*")
    project.build("results/host/encoder_static_fp16")
    assert Tokenizer.from_file("results/host/encoder_static_fp16/tokenizer.json").encode("kiln").ids == [0, 57, 2]


def test_a_snapshot_that_may_be_partial_is_refused_while_the_hub_does_not_answer(project):
    """from_pretrained leaves such a one: it fetches only the files that it needs."""
    commit = "a" * 40
    shutil.copytree("source", f"hub/models--someone--tiny/snapshots/{commit}")
    project.set("models.tiny", {"source": "someone/tiny", "revision": commit})
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(project / "hub")}
    said = project.snakemake("results/sources/tiny", fails=True, env=offline).stdout
    assert "may be only partly in this machine's cache" in said and not (project / "results/sources/tiny").exists()


def without_logits_bias(folder, kind):
    project = generators.seq2seq_project(folder, catalogue.language_model(kind))
    tensors = load_file(project / "source/model.safetensors")
    del tensors["final_logits_bias"]
    return project, tensors


@pytest.mark.parametrize("kind", ["bart", "mbart", "marian"])
def test_a_source_may_leave_a_buffer_to_its_default(tmp_path, kind):
    project, tensors = without_logits_bias(tmp_path, kind)
    save_file(tensors, project / "source/model.safetensors")
    project.build(WEIGHTS)
    model = AutoModelForSeq2SeqLM.from_pretrained(project / "source")
    expected = dict(model.named_parameters(), final_logits_bias=model.final_logits_bias)
    torch.testing.assert_close(load_file(WEIGHTS), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["bart", "marian"])
def test_a_checkpoint_without_a_buffer_is_refused_and_not_given_the_default(tmp_path, kind):
    project, tensors = without_logits_bias(tmp_path, kind)
    torch.save(tensors, project / "step_1.pt")
    project.set("models.tiny.checkpoints", {"glob": "step_*.pt"})
    with pytest.raises(KilnError, match=r"step_1\.pt: lacks final_logits_bias"):
        project.build(WEIGHTS)


@pytest.mark.parametrize("left_out", [(), ("weight", "bias")])
def test_a_backbone_is_read_under_the_names_that_transformers_saves(tmp_path, left_out):
    """Swin's last norm is optional in a backbone, and files from before it was added lack it."""
    project = scenes.project(tmp_path, "upernet")
    tensors = load_file(project / "source/model.safetensors")
    for name in left_out:
        del tensors[f"backbone.swin.layernorm.{name}"]
    save_file(tensors, project / "source/model.safetensors")
    project.build(weights := WEIGHTS.replace("tiny", "source"))
    expected = type(project.stock[0]).from_pretrained(project / "source").state_dict()
    torch.testing.assert_close(load_file(weights), dict(expected), rtol=0, atol=0)


def test_an_optional_tensor_whose_default_is_random_is_not_made_up(tmp_path, monkeypatch):
    project = scenes.project(tmp_path, "upernet")
    monkeypatch.setattr(type(project.stock[0]), "_keys_to_ignore_on_load_missing", ["decode_head.classifier"])
    tensors = load_file(project / "source/model.safetensors")
    del tensors["decode_head.classifier.weight"]
    save_file(tensors, project / "source/model.safetensors")
    with pytest.raises(KilnError, match=r"lacks decode_head\.classifier\.weight\."):
        project.build(WEIGHTS.replace("tiny", "source"))
