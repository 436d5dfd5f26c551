"""ResNet-50 as a model of your own: the module, its input, and how a sample is read."""

import numpy as np
from PIL import Image
from torch import Tensor, nn
from transformers import ResNetConfig, ResNetForImageClassification

from edgekiln.tasks.own_model import Input, OwnModel, Sample

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


class Classifier(OwnModel):
    inputs = {"pixels": Input("batch", 3, 224, 224)}
    outputs = ["logits"]
    gives_labels = True

    def build(self) -> nn.Module:
        return ResNetForImageClassification(ResNetConfig.from_pretrained(self.source))

    def forward(self, model: nn.Module, pixels: Tensor) -> Tensor:
        return model(pixels).logits

    def read(self, sample: Sample) -> np.ndarray:
        image = Image.open(sample.files[0]).convert("RGB").resize((224, 224))
        return ((np.asarray(image) / 255 - MEAN) / STD).transpose(2, 0, 1)
