"""Models with a tower for pictures and one for texts, against transformers' zero-shot pipeline."""

import json
from pathlib import Path

import pytest
import scenes
import torch
import transformers as tf
from projects import APP
from transformers import Siglip2ImageProcessorPil

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.release.verify import verify
from edgekiln.tasks.pictures.preprocessing import observe

LABELS = ["a red disc", "Fog, at dawn!", "the  sea"]


@pytest.mark.parametrize("target", ["onnx", "coreml", "executorch"])
@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_both_towers_ship_and_give_the_pipelines_scores(tmp_path, kind, target):
    project = scenes.project(tmp_path, kind)
    assert list(project.settings()["graphs"]) == ["vision", "text"]
    report = scenes.ship(project, target)
    assert (report["reasons"], report["metrics"]["cross_ranking_agreement"]) == ([], 1)
    host, (model, processor, tokenizer) = edgekiln.host.load(APP), project.stock
    pipeline = tf.ZeroShotImageClassificationPipeline(
        model=model, image_processor=processor, tokenizer=tokenizer, device="cpu"
    )
    for path in scenes.unseen():
        expected = {each["label"]: each["score"] for each in pipeline(path, candidate_labels=LABELS)}
        assert dict(zip(LABELS, host.classify(path, LABELS), strict=True)) == pytest.approx(expected, abs=1e-4)
    printed = json.loads(project.command("run", "app", path, *(f"--label={each}" for each in LABELS)))
    assert [each["label"] for each in printed["labels"]] == list(expected)
    with torch.no_grad():
        text = model.get_text_features(**tokenizer(LABELS[1], padding="max_length", return_tensors="pt")).pooler_output
    assert host.encode_text(LABELS[1]) == pytest.approx((text[0] / text.norm()).numpy(), abs=1e-4)
    assert list(verify(Path(APP)))[-1].endswith("test vectors hold")


def test_a_processor_that_gives_patches_is_refused_for_that():
    processor = Siglip2ImageProcessorPil()
    with pytest.raises(KilnError, match="gives patches or tiles"):
        observe(lambda image: processor(image, return_tensors="np")["pixel_values"])
