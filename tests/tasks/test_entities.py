"""A tagger's spans, against transformers' pipeline."""

import json

import heads
import pytest
import transformers as tf
from projects import APP

import edgekiln.host
from edgekiln.host.tasks.text_encoder import EncoderHost, overlap

pytestmark = pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")


def spans(entities, label):
    found = [each for each in entities if each["end"] > each["start"]]  # The pipeline may give an empty one twice.
    return [(each[label], each["start"], each["end"], pytest.approx(each["score"], abs=1e-4)) for each in found]


@pytest.mark.parametrize(("head", "target"), [("tagger", "coreml"), ("tagger of bytes", "onnx")])
def test_the_entities_are_the_pipelines_in_a_text_of_any_length(tmp_path, head, target):
    project = heads.released(tmp_path, head, target)
    host, pipeline = edgekiln.host.load(APP), tf.pipeline("ner", "source", aggregation_strategy="first", device="cpu")
    pipeline.tokenizer.model_max_length = host.limit
    texts = [heads.LONG, *heads.TEXTS, *heads.varied_texts(30)]
    assert len(host.windows(heads.LONG)) > 3
    for text in texts:
        assert spans(host.entities(text), "label") == spans(pipeline(text, stride=overlap(host.limit)), "entity_group")
    printed = json.loads(project.command("run", "app", heads.LONG))["entities"]
    assert printed
    assert all(each["text"] == heads.LONG[each["start"] : each["end"]] for each in printed)
    assert host.entities("") == []


def test_a_host_that_loses_the_second_window_fails_the_gate(tmp_path, monkeypatch):
    read = EncoderHost.read_entities
    monkeypatch.setattr(
        EncoderHost, "read_entities", lambda host, text, windows, logits: read(host, text, windows[:1], logits)
    )
    report = heads.PROJECTS["tagger"](tmp_path).ship("onnx", "encoder_static", "fp32")
    assert "an entity at" in "".join(report["reasons"])
