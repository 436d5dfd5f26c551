"""Holds the zoo's detectors, segmenters and two-tower models against their libraries, from the file on."""

import numpy as np
import scenes
import tiny
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from zoo.stock import Called

NAMES = ["clip", "detr", "rt_detr", "segformer", "siglip", "ssdlite", "yolos"]
_LABEL = "a red disc"


def prepare(name, folder):
    """Gives the project and the stock model."""
    project = scenes.own_project(folder, name) if name in scenes.OWN else scenes.project(folder, name)
    return project, project.net if name in scenes.OWN else project.stock[0]


def for_stock_converters(name, project, model):
    """Gives the network alone, for one size and without what chooses among its outputs, and two inputs."""
    images = [scenes.scene(seed, (320, 320))[0] for seed in (7, 8)]
    if name == "ssdlite":
        trunk = Called(lambda x: model.head(list(model.backbone(x).values())), model)
        return trunk, *((to_tensor(image)[None],) for image in images)
    text = _tokens(project) if project.stock[2:] else {}

    def call(pixels):
        output = model(pixel_values=pixels, **text)
        return [output[key] for key in ("logits", "pred_boxes", "image_embeds", "text_embeds") if key in output]

    return Called(call, model), *((project.stock[1](image, return_tensors="pt")["pixel_values"],) for image in images)


@torch.no_grad()
def error(name, project, model, host):
    """On a picture that neither calibration nor the gate has seen."""
    image = Image.open(path := scenes.unseen()[0])
    if name == "ssdlite":
        return _of_boxes(host.detect(path, 0), model([to_tensor(image)])[0], image)
    processor, size = project.stock[1], [image.size[::-1]]
    output = model(**processor(image, return_tensors="pt"), **_tokens(project) if project.stock[2:] else {})
    if project.stock[2:]:
        ours = np.concatenate([host.encode_image(path), host.encode_text(_LABEL)])
        return tiny.rel_l2(ours, torch.cat([output.image_embeds[0], output.text_embeds[0]]))
    if name == "segformer":
        return tiny.rel_l2(host.logits(image), output.logits[0])
    return _of_boxes(host.detect(path, 0), processor.post_process_object_detection(output, 0.0, size)[0], image)


def _tokens(project):
    return project.stock[2](_LABEL, padding="max_length", return_tensors="pt")


def _of_boxes(ours, theirs, image):
    """Each of the model's five best, against the nearest that the release gives."""
    wanted = torch.cat([theirs["boxes"] / max(image.size), theirs["scores"][:, None]], 1)
    wanted = wanted[theirs["scores"].argsort(descending=True)[:5]]
    found = torch.tensor([[*(x / max(image.size) for x in each["box"]), each["score"]] for each in ours])
    return tiny.rel_l2(found[torch.cdist(wanted, found).argmin(1)].numpy(), wanted)
