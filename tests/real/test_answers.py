"""Published detectors, image-text models, taggers and translators, from `init` to their libraries' own answers."""

import shutil

import numpy as np
import photographs
import pytest
import torch
import transformers as tf
from PIL import Image
from projects import ROOT, Project

import edgekiln.host
from edgekiln.host.tasks.detection import overlaps
from edgekiln.host.tasks.text_encoder import overlap
from edgekiln.store.hashes import size_of
from edgekiln.tasks.samples.texts import read_samples

pytestmark = pytest.mark.real

DETR, SIGLIP, NER = "facebook/detr-resnet-50", "google/siglip-base-patch16-224", "dslim/bert-base-NER"
# How far a score may be from the library's, by release.
SCORES = {"android": 1e-3, "edge": 1e-3, "apple": 0.03, "small": 0.15}
TEXTS = [
    "Ada Lovelace wrote to Charles Babbage from Ockham Park in Surrey.",
    "The Zürich office of the Red Cross opened on Monday 🎉, said O'Brien.",
    "Nothing is named here.",
]


def released(folder, model, *, photos=False):
    """Builds what `init` writes and, for a model of pictures, an int8 release `small`."""
    samples = ["--samples", photographs.of_things(folder / "photos")] if photos else []
    Project(folder).edgekiln("init", folder / "app", "--model", model, "--no-int8", *samples)
    project = Project(folder / "app")
    if photos:
        project.set("releases.small", {"target": "onnx", "graphs": dict.fromkeys(project.settings()["graphs"], "int8")})
    print(*project.snakemake().stdout.splitlines()[-5:], sep="\n")
    if photos:
        share = size_of(project / "results/release/small") / size_of(project / "results/release/android")
        print(f"int8 has {share:.1%} of fp32's size")
        assert share <= 0.35
    return project


def hosts(project):
    for name in project.settings()["releases"]:
        yield name, edgekiln.host.load(project / f"results/release/{name}")


@torch.no_grad()
def check_boxes(hosts, pictures):
    model, expected = tf.AutoModelForObjectDetection.from_pretrained(DETR), {}
    processor = tf.DetrImageProcessorPil.from_pretrained(DETR)
    for path in pictures:
        image = Image.open(path).convert("RGB")
        output = model(**processor(image, return_tensors="pt"))
        (expected[path],) = processor.post_process_object_detection(output, 0.7, [image.size[::-1]])
    assert sum(len(each["boxes"]) for each in expected.values()) >= 3
    for name, host in hosts:
        for path, theirs in expected.items():
            ours = host.detect(path)
            table = overlaps(theirs["boxes"].numpy(), np.reshape([each["box"] for each in ours], (-1, 4)))
            for row, label, score in zip(table, theirs["labels"].tolist(), theirs["scores"].tolist(), strict=True):
                partner = ours[row.argmax()]
                print(name, path.name, partner["label"], f"{score:.4f} {partner['score']:.4f} IoU {row.max():.4f}")
                assert partner["label"] == model.config.id2label[label]
                assert partner["score"] == pytest.approx(score, abs=SCORES[name])
                assert row.max() > 1 - SCORES[name]
            assert sum(each["score"] > 0.7 + SCORES[name] for each in ours) <= len(table)


def check_labels(hosts, pictures):
    processor = tf.SiglipImageProcessorPil.from_pretrained(SIGLIP)
    pipeline = tf.pipeline("zero-shot-image-classification", SIGLIP, image_processor=processor, device="cpu")
    labels = ["a motorcycle in a garage", "raindrops on glass", "a storm cloud", "coins", "ein Käfer, grün!"]
    expected = {path: pipeline(str(path), candidate_labels=labels) for path in pictures}
    for name, host in hosts:
        for path, theirs in expected.items():
            ours = dict(zip(labels, host.classify(path, labels).tolist(), strict=True))
            print(name, path.name, theirs[0], ours[theirs[0]["label"]])
            assert ours == pytest.approx({each["label"]: each["score"] for each in theirs}, abs=SCORES[name])
            assert max(ours, key=ours.get) == theirs[0]["label"]


def test_detr(tmp_path):
    check_boxes(hosts(released(tmp_path, DETR, photos=True)), photographs.unseen())


def test_siglip(tmp_path):
    check_labels(hosts(released(tmp_path, SIGLIP, photos=True)), photographs.unseen())


def test_bert_ner(tmp_path):
    pipeline = tf.pipeline("ner", NER, aggregation_strategy="first", device="cpu")
    for name, host in hosts(released(tmp_path, NER)):
        pipeline.tokenizer.model_max_length = host.limit
        for text in (*TEXTS, " ".join(TEXTS * 16)):
            ours, theirs = host.entities(text), pipeline(text, stride=overlap(host.limit))
            assert [(each["label"], each["start"], each["end"]) for each in ours] == [
                (each["entity_group"], each["start"], each["end"]) for each in theirs
            ]
            assert [each["score"] for each in ours] == pytest.approx([x["score"] for x in theirs], abs=SCORES[name])
        assert len(host.windows(text)) > 1


@pytest.mark.parametrize("target", ["onnx", "coreml", "executorch"])
def test_t5_with_four_beams_gives_transformers_text_on_every_sample(tmp_path, target):
    project = Project(shutil.copytree(ROOT / "examples/translate", tmp_path / "app"))
    shutil.copy(ROOT / "Snakefile", project.folder)
    settings, given = {"num_beams": 4, "early_stopping": True, "no_repeat_ngram_size": 3}, project.settings()["models"]
    project.set("models.t5.generation.overrides", settings)
    project.set("releases", {"app": {"target": target, "graphs": {"encoder": "fp32", "decoder": "fp32"}}})
    project.snakemake()
    ((_, host),), source, prefix = hosts(project), given["t5"]["source"], given["t5"]["generation"]["prefix"]
    model, tokenizer = tf.AutoModelForSeq2SeqLM.from_pretrained(source), tf.AutoTokenizer.from_pretrained(source)
    for sample in read_samples(project / given["t5"]["evaluation"]):
        output = model.generate(**tokenizer(prefix + sample.text, return_tensors="pt"), max_new_tokens=60, **settings)
        assert host.generate(sample.text, max_new_tokens=60) == tokenizer.decode(output[0], skip_special_tokens=True)
