"""Embedders, rerankers and question answering, against sentence-transformers and transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from projects import Project
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

from edgekiln.commands.main import main
from edgekiln.errors import KilnError
from edgekiln.host.functions import TruncatedInput
from edgekiln.host.tasks.text_encoder import EncoderHost
from edgekiln.host.tasks.text_encoder.sentences import SentenceHost
from edgekiln.parity.metrics.ranking import neighbor_agreement, ranking_agreement
from edgekiln.tasks.text_encoder.pooling import MODES

TEXTS = tiny.texts(3, [2, 3, 4, 5, 6, 7, 8, 9])
LONG = tiny.texts(4, [70])[0]


def save_for_pairs(auto, **settings):
    model, tokenizer = tiny.model("bert", auto, num_hidden_layers=1, **settings), tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer = type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer, pad_token="[PAD]", model_input_names=names, model_max_length=24
    )
    model.save_pretrained("source")
    tokenizer.save_pretrained("source")
    Path("pairs.csv").write_text(
        "query,passage\n" + "".join(f'w{i // 4} w7,"{text}"\n' for i, text in enumerate(TEXTS))
    )
    return model, tokenizer


@pytest.mark.parametrize("target", ["coreml", "onnx"])
def test_every_pooling_and_module_with_prompts_and_fewer_dimensions(tmp_path, target, monkeypatch):
    torch.manual_seed(0)
    first = modules.Transformer(
        str(tiny.save_source(tmp_path / "base", tiny.model("bert", num_hidden_layers=1))), max_seq_length=20
    )
    steps = [
        modules.Pooling(32, tuple(MODES.values()), include_prompt=False),
        modules.Dense(192, 24, use_residual=True),
    ]
    steps += [tiny.randomise(modules.LayerNorm(24)), modules.Normalize()]
    prompts = {"query": "w1 w2 ", "document": "w3 "}
    SentenceTransformer(modules=[first, *steps], prompts=prompts, default_prompt_name="document").save("source")
    Path("texts.txt").write_text("\n".join([*TEXTS, LONG]))
    project = Project.for_model(tmp_path, "--samples", "texts.txt", "--target", target)
    project.set("models.source.truncate_dim", 16)
    release, limit = ("apple", 0.01) if target == "coreml" else ("android", 1e-5)
    host, library, text = project.host(release), SentenceTransformer("source", truncate_dim=16), "w9 grüße w4"
    assert tiny.rel_l2(host.encode(text), library.encode(text)) < limit
    assert tiny.rel_l2(host.encode_query(text), library.encode_query(text)) < limit
    with pytest.warns(TruncatedInput):
        assert tiny.rel_l2(host.encode(LONG, prompt=""), library.encode(LONG, prompt="")) < limit
    assert project.json(f"results/parity/{release}.json")["metrics"]["neighbor_agreement"] == 1
    assert "`pooling_mask` is 1 on the text's tokens" in (project / f"results/release/{release}/README.md").read_text()
    if target == "onnx":
        monkeypatch.setattr(SentenceHost, "_named", lambda host, name: "")
        project.write(
            "data/evaluation.jsonl", "\n".join(json.dumps({"text": each}) for each in tiny.texts(9, range(2, 12)))
        )
        with pytest.raises(KilnError, match="the gate failed"):
            project.build("results/release/android")
        assert any("neighbor_agreement" in reason for reason in project.json("results/parity/android.json")["reasons"])


@pytest.mark.parametrize("target", ["coreml", "executorch"])
def test_a_reranker_gets_its_token_types(tmp_path, target, monkeypatch, capsys):
    save_for_pairs(transformers.AutoModelForSequenceClassification, num_labels=1)
    project = Project.for_model(tmp_path, "--samples", "pairs.csv", "--target", target)
    release, limit = ("apple", 0.01) if target == "coreml" else ("edge", 1e-5)
    host, documents = project.host(release), [*tiny.texts(5, [3, 8]), LONG]
    expected = CrossEncoder("source").predict([("w4 w5", each) for each in documents])
    with pytest.warns(TruncatedInput):
        assert tiny.rel_l2(host.score("w4 w5", documents), expected) < limit
    assert project.json(f"results/parity/{release}.json")["metrics"]["ranking_agreement"] == 1
    capsys.readouterr()
    assert main(["run", release, "w4 w5", "--pair", documents[0]]) == 0
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(expected[0], rel=limit)
    monkeypatch.setattr(EncoderHost, "_encode", lambda host, tokens: host.encode_ids(tokens.ids))
    project.write("data/evaluation.jsonl", json.dumps({"text": "w1", "text_pair": "w2 w3 w4"}))
    with pytest.raises(KilnError, match="the gate failed"):
        project.build(f"results/release/{release}")


def test_an_answer_is_the_best_span_also_of_a_long_context(tmp_path):
    model, tokenizer = save_for_pairs(transformers.AutoModelForQuestionAnswering)
    project = Project.for_model(tmp_path, "--samples", "pairs.csv", "--target", "onnx")
    with (project / "data/evaluation.jsonl").open("a") as file:
        print(json.dumps({"text": "w1", "pair": LONG}), file=file)
    host, words = project.host("android"), tiny.texts(6, [12])[0].split()
    found = model(**tokenizer("w8 w9", " ".join(words), return_tensors="pt"))
    spans = [(first, last) for first in range(12) for last in range(first, 12)]
    first, last = max(spans, key=lambda span: found.start_logits[0, 4 + span[0]] + found.end_logits[0, 4 + span[1]])
    assert host.answer("w8 w9", " ".join(words)) == " ".join(words[first : last + 1])
    assert len(host.read("w8", LONG)[1]) > 70


def test_the_search_metrics_see_a_changed_order_and_pass_over_near_ties():
    rows = np.random.default_rng(0).normal(size=(30, 8))
    assert neighbor_agreement(list(zip(rows + 1e-4, rows, strict=True))) == {"neighbor_agreement": 1}
    assert neighbor_agreement(list(zip(rows[::-1], rows, strict=True)))["neighbor_agreement"] < 0.5
    assert ranking_agreement([("a", 2, 1), ("a", 1, 1.001), ("a", 5, 5), ("b", 9, 0)]) == {"ranking_agreement": 1}
    assert ranking_agreement([("a", 2, 1), ("a", 1, 2), ("a", 5, 5)]) == {"ranking_agreement": 2 / 3}
