"""Beam search, against transformers' `generate`."""

import random
from pathlib import Path

import generators
import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from projects import APP, Project

import edgekiln.host
from edgekiln.host.generation import decoding
from edgekiln.host.generation.beams import search
from edgekiln.host.generation.token_rules import Rules
from edgekiln.release.verify import verify
from edgekiln.tasks.generation.config import beams, score_rules

TEXTS = tiny.texts(9, (1, 3, 6, 7, 13))


def eager_to_end(model, boost=3.0):
    """A seeded model hardly ever ends a text, and lengths would then never compete."""
    with torch.no_grad():
        model.final_logits_bias[0, 2] = boost
    return model


def generated(model, text, count, **settings):
    ids = torch.tensor([tiny.tokenizer()(text)["input_ids"]])
    return model.generate(ids, max_new_tokens=count, do_sample=False, use_cache=False, **settings)[0, 1:].tolist()


@torch.inference_mode()
def test_drawn_settings_give_transformers_tokens():
    model, lengths, differ = generators.seq2seq_model("bart"), set(), 0
    for seed in range(40):
        draw = random.Random(seed)
        eager_to_end(model, draw.uniform(0, 6))
        settings = {
            "num_beams": draw.choice([2, 3, 5]),
            "length_penalty": draw.choice([-0.5, 0.0, 0.6, 1.0, 2.0]),
            "early_stopping": draw.choice([True, False, "never"]),
            "no_repeat_ngram_size": draw.choice([0, 1, 2]),
            "repetition_penalty": draw.choice([1.0, 1.4]),
            "min_new_tokens": draw.choice([None, 3]),
            "forced_eos_token_id": draw.choice([None, 2]),
            "renormalize_logits": draw.choice([False, True]),
        }
        config, text = tf.GenerationConfig(eos_token_id=2, **settings), draw.choice(TEXTS)
        ids = torch.tensor([tiny.tokenizer()(text)["input_ids"]])

        def advance(grown, parents, ids=ids):
            given = torch.tensor([[1, *beam] for beam in grown])
            return model(ids.expand(len(grown), -1), decoder_input_ids=given).logits[:, -1].numpy()

        found = search(advance, 7, Rules([2], [], score_rules(config), beams=beams(config)), [1]).tokens
        assert found == generated(model, text, 7, **settings), settings
        lengths.add(len(found))
        differ += found != generated(model, text, 7, **settings | {"num_beams": 1})
    assert len(lengths) > 3
    assert differ > 10


def searching(kind):
    model = generators.seq2seq_model(kind)
    model.generation_config.update(num_beams=3, length_penalty=1.5, no_repeat_ngram_size=2, early_stopping=True)
    return model if kind == "t5" else eager_to_end(model, 1.0)


def ship(project, target):
    return project.ship(target, None, None, graphs={"encoder": "fp32", "decoder": "fp32"})


@pytest.mark.parametrize(("kind", "target"), [("t5", "onnx"), ("bart", "coreml"), ("marian", "executorch")])
def test_a_release_searches_as_its_generation_config_says(tmp_path, kind, target):
    assert ship(generators.seq2seq_project(tmp_path, searching(kind)), target)["reasons"] == []
    host, model = edgekiln.host.load(APP), tf.AutoModelForSeq2SeqLM.from_pretrained("source")

    def texts(**settings):
        found = (generated(model, text, 8, **settings) for text in TEXTS)
        return [
            tiny.tokenizer().decode([each for each in tokens if each != 2], skip_special_tokens=True)
            for tokens in found
        ]

    assert [host.generate(text, max_new_tokens=8) for text in TEXTS] == texts() != texts(num_beams=1)
    assert list(verify(Path(APP)))[-1].endswith("test vectors hold")


def test_a_cache_that_does_not_follow_its_beams_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding.Cache, "reorder", lambda cache, parents: None)
    assert ship(generators.seq2seq_project(tmp_path, searching("t5")), "onnx")["verdict"] == "fail"


def test_init_leaves_the_beams_alone(tmp_path):
    tiny.save_source(tmp_path / "source", searching("t5"))
    (model,) = Project.for_model(tmp_path).settings()["models"].values()
    assert "overrides" not in model.get("generation", {})


def test_scores_that_are_not_finite_are_an_error():
    rules = Rules([2], [], score_rules(config := tf.GenerationConfig(num_beams=2)), beams=beams(config))
    with pytest.raises(edgekiln.errors.KilnError, match="Step 1 gives NaN"):
        search(lambda grown, parents: np.full((2, 5), np.nan), 3, rules, [1])
