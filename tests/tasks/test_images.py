"""Image models against transformers and timm, and their Core ML form against coremltools' own."""

import json
import types
from pathlib import Path

import coremltools as ct
import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from choosers import picture
from pictures import LABELS, photos
from PIL import Image
from projects import Project
from transformers.image_utils import load_image

import edgekiln.host
from edgekiln import extras
from edgekiln.commands.main import main
from edgekiln.errors import KilnError
from edgekiln.host.pixels import pixels_of
from edgekiln.host.tasks import images as pixels
from edgekiln.targets.coreml.program import block_of
from edgekiln.targets.coreml.run import AppleRunner
from edgekiln.tasks.pictures.preprocessing import observe


def odd_files():
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(7, (70, 41)).save("turned.jpg", exif=exif)
    for name in ("L.png", "RGBA.png", "CMYK.jpg", "P.gif"):
        picture(8, (45, 77)).convert(Path(name).stem).save(name)
    return ["turned.jpg", "L.png", "RGBA.png", "CMYK.jpg", "P.gif"]


def test_a_classifier_is_one_for_vision_too(tmp_path, monkeypatch, capsys):
    config = tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], id2label=dict(enumerate(LABELS)))
    model, processor = (
        tiny.randomise(tf.ResNetForImageClassification(config)),
        tf.ConvNextImageProcessorPil(size={"shortest_edge": 32}),
    )
    for each in (model, processor):
        each.save_pretrained("source")
    project = Project.for_model(tmp_path, "--samples", photos())
    host = project.host("apple")
    for file in odd_files():
        expected = model(**processor(load_image(file), return_tensors="pt")).logits[0].softmax(0).detach()
        assert tiny.rel_l2(host.classify(file), expected) < 0.003
    capsys.readouterr()
    assert main(["run", "apple", file]) == main(["verify", "apple"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[0])["labels"][0]["label"] == LABELS[expected.argmax()]
    assert "VNClassificationObservation" in (project / "results/release/apple/README.md").read_text()

    layers = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()).eval()
    given = {"inputs": [ct.ImageType("image", (1, 3, 32, 32))], "classifier_config": ct.ClassifierConfig(LABELS)}
    stock = ct.convert(
        torch.jit.trace(layers, torch.zeros(1, 3, 32, 32)), **given, minimum_deployment_target=ct.target.iOS18
    )
    ours, theirs = ct.utils.load_spec(str(host.runner.path)), stock.get_spec()
    assert not ours.description.functions and ours.description.input == theirs.description.input
    assert ours.description.output[-2:] == theirs.description.output[-2:]
    assert ours.description.predictedProbabilitiesName == theirs.description.predictedProbabilitiesName
    a, b = (spec.mlProgram.functions["main"] for spec in (ours, theirs))
    last, other = (block_of(each).operations[-1] for each in (a, b))
    assert (a.inputs, last.outputs, last.inputs["classes"]) == (b.inputs, other.outputs, other.inputs["classes"])

    def predict(inputs):
        return {"logits": np.asarray(inputs["image"]), "probabilities": 0, "classLabel": "owl"}

    monkeypatch.setattr(
        ct.models, "MLModel", lambda path, function_name, compute_units: types.SimpleNamespace(predict=predict)
    )
    image = pixels_of(load_image(file), host.settings)
    assert (
        AppleRunner(host.runner.path, "all").run("L1", {"image": image})["logits"] == image[0].transpose(1, 2, 0)
    ).all()

    monkeypatch.setattr(
        pixels, "read_image", lambda given: load_image(str(given) if isinstance(given, Path) else given).rotate(180)
    )
    with pytest.raises(KilnError, match="the gate failed"):
        project.build("results/release/android")


def test_an_encoder_gives_its_first_token_where_it_has_no_pooling_of_its_own(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    model = tiny.randomise(tf.ViTModel(tf.ViTConfig(**sizes, image_size=16, patch_size=8), add_pooling_layer=False))
    processor = tf.ViTImageProcessorPil(size={"height": 16, "width": 16})
    for each in (model, processor):
        each.save_pretrained("source")
    host = Project.for_model(tmp_path, "--samples", photos()).host("edge")
    expected = model(**processor(load_image(odd_files()[0]), return_tensors="pt"))[0][0, 0].detach()
    assert tiny.rel_l2(host.encode("turned.jpg"), expected) < 1e-5


def test_a_timm_model(tmp_path, monkeypatch):
    import timm.data

    odd_files()
    model = timm.create_model("test_resnet").eval()
    timm.models._hub.save_for_hf(model, "source", safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(transform(Image.open("L.png").convert("RGB"))[None])[0].detach()
    with monkeypatch.context() as without_timm:
        without_timm.setitem(extras.EXTRAS, "vision", ("a_package_that_is_absent",))
        assert main(["init", ".", "--model", "source", "--samples", photos(["crane", "Tabby"])]) == 1
    project = Project.for_model(tmp_path, "--samples", "photos", "--target", "onnx")
    project.build("results/release/android")
    assert project.json("results/parity/android.json")["graphs"]["encoder"]["reference"] == "timm"
    assert tiny.rel_l2(edgekiln.host.load("results/release/android").encode("L.png"), expected) < 1e-5


@pytest.mark.parametrize("name", "Bit CLIP DeiT Levit MobileNetV2 MobileViT PoolFormer Siglip".split())
def test_a_processor_is_followed_without_code_of_its_own(name):
    processor, image = (
        getattr(tf, f"{name}ImageProcessorPil")(**{"MobileViT": {"size": 288}}.get(name, {})),
        picture(1, (403, 290)),
    )

    def process(image):
        return processor(image, return_tensors="np")["pixel_values"]

    assert np.abs(observe(process)(image) - process(image)).max() < 1e-5
    with pytest.raises(KilnError, match="does more than resize"):
        observe(lambda image: process(image)[..., ::-1])
