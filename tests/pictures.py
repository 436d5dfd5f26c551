"""Tiny image models, with photos in a folder for each label."""

from pathlib import Path

import tiny
import transformers as tf
from choosers import picture
from projects import Project

LABELS = ["crane", "owl", "grüße"]


def photos(folders=LABELS[:2], count=4):
    for index in range(count):
        Path("photos", folders[index % len(folders)]).mkdir(parents=True, exist_ok=True)
        picture(index, (50 + 9 * index, 61)).save(f"photos/{folders[index % len(folders)]}/{index}.jpg")
    return "photos"


def resnet(labels=LABELS, **settings):
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 16], "depths": [1, 1]}
    config = tf.ResNetConfig(**sizes, id2label=dict(enumerate(labels)), **settings)
    return tiny.randomise(tf.ResNetForImageClassification(config))


def vit(**settings):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    config = tf.ViTConfig(**sizes, image_size=16, patch_size=8, **settings)
    return tiny.randomise(tf.ViTModel(config, add_pooling_layer=False))


def project(folder, model, processor=None, samples=None):
    for each in (model, processor or tf.ViTImageProcessorPil(size={"height": 16, "width": 16})):
        each.save_pretrained("source")
    return Project.for_model(folder, "--samples", samples or photos(count=8))
