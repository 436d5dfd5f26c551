"""Tiny seeded detectors, segmenters and two-tower models, with projects of drawn scenes for them."""

import json
import runpy
import shutil
import string
from pathlib import Path

import numpy as np
import tiny
import torch
import transformers as tf
from PIL import ExifTags, Image, ImageDraw
from projects import ROOT, Project

from edgekiln.tasks.own_inputs import PHRASES

LABELS = ["ground", "disc", "grüße"]
_NAMED = {"id2label": dict(enumerate(LABELS)), "label2id": {name: index for index, name in enumerate(LABELS)}}
_BLOCK = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
_CODER = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
_CODER |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_queries": 12}
_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 16], "depths": [1, 1, 1, 1]}
_SQUARE = {"size": {"height": 64, "width": 64}}


def scene(seed, size=None):
    """Gives a picture, its two boxes, and its mask."""
    draw = np.random.default_rng(seed)
    width, height = size or draw.integers(50, 130, 2).tolist()
    image, mask = Image.fromarray(draw.integers(0, 90, (height, width, 3), np.uint8)), Image.new("L", (width, height))
    boxes = []
    for index, shape in ((1, "ellipse"), (2, "rectangle")):
        left, top = draw.integers(0, width // 2), draw.integers(0, height // 2)
        box = [int(each) for each in (left, top, left + width // 3, top + height // 3)]
        for canvas, colour in ((image, tuple(draw.integers(100, 256, 3).tolist())), (mask, index)):
            getattr(ImageDraw.Draw(canvas), shape)(box, colour)
        boxes.append({"label": LABELS[index], "box": box})
    return image, boxes, mask


def unseen():
    """Writes pictures that no gate has seen: a wide one, a tall one, and one that a camera saved on its side."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    scene(101, (211, 53))[0].save("wide.png")
    scene(102, (40, 97))[0].save("tall.png")
    scene(103, (120, 90))[0].save("turned.jpg", exif=exif)
    return ["wide.png", "tall.png", "turned.jpg"]


def samples(kind, count=6):
    """Writes a manifest whose pictures have `boxes`, a `mask`, or a `text` and a `label`."""
    Path("scenes").mkdir(exist_ok=True)
    rows = []
    for seed in range(count):
        image, boxes, mask = scene(seed)
        image.save(f"scenes/{seed}.png")
        mask.save(f"scenes/{seed}_mask.png")
        own = {"boxes": boxes, "mask": f"{seed}_mask.png", "text": PHRASES[seed]}[kind]
        rows.append({"file": f"{seed}.png", kind: own} | ({"label": LABELS[seed % 2]} if kind == "text" else {}))
    Path("scenes/all.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "scenes/all.jsonl"


@torch.no_grad()
def _seeded(model, sure=()):
    """The layers that are `sure` get large weights, so that some scores are high and the answers differ."""
    tiny.randomise(model)
    for name, weight in model.named_parameters():
        weight *= 4 if name.endswith(sure) else 0.3 if weight.ndim == 4 and weight.shape[1] > 3 else 1
    return model


def _swin(stages):
    sizes = {"embed_dim": 8, "depths": [2, 1, 1, 1], "num_heads": [1, 1, 2, 2], "window_size": 2}
    return tf.SwinConfig(image_size=64, out_indices=stages, **sizes)


def detr(has_swin=False):
    backbone = _swin([4]) if has_swin else tf.ResNetConfig(**_RESNET, out_features=["stage4"])
    model = tf.DetrForObjectDetection(tf.DetrConfig(backbone_config=backbone, **_CODER, **_NAMED))
    sure = "class_labels_classifier.weight", "query_position_embeddings.weight"
    return _seeded(model, sure), tf.DetrImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 107})


def yolos(**processor):
    config = tf.YolosConfig(**_BLOCK, image_size=[64, 64], patch_size=16, num_detection_tokens=8, **_NAMED)
    return _seeded(tf.YolosForObjectDetection(config), "layers.2.weight"), tf.YolosImageProcessorPil(
        **processor or _SQUARE
    )


def deformable_detr():
    backbone = tf.ResNetConfig(**_RESNET, out_indices=[2, 3, 4])
    config = tf.DeformableDetrConfig(backbone_config=backbone, **_CODER | {"decoder_layers": 2}, **_NAMED)
    processor = tf.DeformableDetrImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 107})
    return _seeded(tf.DeformableDetrForObjectDetection(config)), processor


def rt_detr(kind=tf.RTDetrConfig, decoder_layers=1):
    backbone = tf.RTDetrResNetConfig(**_RESNET, out_indices=[2, 3, 4])
    sizes = {"encoder_hidden_dim": 32, "encoder_in_channels": [16] * 3, "decoder_in_channels": [32] * 3}
    config = kind(backbone_config=backbone, **_CODER | {"decoder_layers": decoder_layers}, **sizes, **_NAMED)
    return _seeded(tf.AutoModelForObjectDetection.from_config(config)), tf.RTDetrImageProcessorPil(**_SQUARE)


def upernet():
    sizes = {"hidden_size": 16, "auxiliary_in_channels": 32, "auxiliary_channels": 8}
    config = tf.UperNetConfig(backbone_config=_swin([1, 2, 3, 4]), **sizes, **_NAMED)
    return _seeded(tf.UperNetForSemanticSegmentation(config)), tf.SegformerImageProcessorPil(**_SQUARE)


def segformer():
    sizes = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [16, 32], "num_attention_heads": [1, 2]}
    sizes |= {"num_encoder_blocks": 2, "patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2]}
    model = tf.SegformerForSemanticSegmentation(tf.SegformerConfig(**sizes, decoder_hidden_size=16, **_NAMED))
    return _seeded(model, "classifier.weight"), tf.SegformerImageProcessorPil(**_SQUARE)


def clip():
    pieces = [
        *string.printable[:94],
        *(f"{each}</w>" for each in string.printable[:94]),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    tokenizer = tf.CLIPTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)}, merges=[], model_max_length=40
    )
    text = {"vocab_size": len(pieces), "max_position_embeddings": 40, "bos_token_id": 188, "eos_token_id": 189}
    vision = _BLOCK | {"image_size": 32, "patch_size": 8}
    config = tf.CLIPConfig(text_config=_BLOCK | text, vision_config=vision, projection_dim=24)
    processor = tf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    return _with_scale(_seeded(tf.CLIPModel(config))), processor, tokenizer


def siglip():
    import sentencepiece

    options = {"vocab_size": 60, "hard_vocab_limit": False, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    texts = iter([*map(str.lower, PHRASES), "this is a photo of", string.ascii_lowercase])
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=texts, model_prefix="pieces", minloglevel=2, **options)
    tokenizer = tf.SiglipTokenizer("pieces.model", model_max_length=64, model_input_names=["input_ids"])
    text = {"vocab_size": 64, "max_position_embeddings": 64, "bos_token_id": None, "eos_token_id": 1}
    config = tf.SiglipConfig(text_config=_BLOCK | text, vision_config=_BLOCK | {"image_size": 32, "patch_size": 8})
    processor = tf.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    return _with_scale(_seeded(tf.SiglipModel(config))), processor, tokenizer


def _with_scale(model):
    model.logit_scale.data.fill_(1.5)
    return model


MAKERS = {"detr": detr, "yolos": yolos, "rt_detr": rt_detr, "segformer": segformer, "clip": clip, "siglip": siglip}
MAKERS |= {"deformable_detr": deformable_detr, "d_fine": lambda: rt_detr(tf.DFineConfig, 2), "upernet": upernet}


def project(folder, kind, **settings):
    """Gives the project as `init` writes it, with the library's own objects as its `stock`."""
    stock = MAKERS[kind](**settings)
    for each in stock:
        each.save_pretrained("source")
    field = "mask" if kind in ("segformer", "upernet") else "text" if stock[2:] else "boxes"
    made = Project.for_model(folder, "--samples", samples(field))
    made.stock = stock
    return made


OWN = {
    "ssdlite": """
import torchvision

from edgekiln.tasks.detection import TorchvisionSsd


class Mine(TorchvisionSsd):
    labels = ["ground", "disc", "grüße"]

    def build(self):
        return torchvision.models.detection.ssdlite320_mobilenet_v3_large(num_classes=3, weights_backbone=None)
""",
    "grid": """
import torch
from torch import nn

from edgekiln.tasks.detection import OwnDetector


class Mine(OwnDetector):
    labels, size, mean, nms_overlap, most_per_label = ["ground", "disc", "grüße"], (32, 48), (0.4, 0.5, 0.6), 0.3, 20

    def build(self):
        return nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 7, 1))

    def candidates(self, model, pixels):
        cells = model(pixels).flatten(2).transpose(1, 2)
        centres = torch.cartesian_prod(torch.arange(4.0), torch.arange(6.0)).flip(1) * 8 + 4 + cells[..., :2].tanh()
        halves = 4 + 8 * cells[..., 2:4].sigmoid()
        return torch.cat([centres - halves, centres + halves], -1), (3 * cells[..., 4:]).sigmoid()
""",
    "u-net": """
import torch
from torch import nn

from edgekiln.tasks.segmentation import OwnSegmenter


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.inner = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())
        self.up, self.last = nn.ConvTranspose2d(16, 16, 2, 2), nn.Conv2d(32, 3, 1)

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([x, self.up(self.inner(x))], 1))


class Mine(OwnSegmenter):
    labels, size, mean, std = ["ground", "disc", "grüße"], (32, 48), (0.3, 0.3, 0.3), (0.1, 0.1, 0.1)

    def build(self):
        return UNet()
""",
}


def own_project(folder, kind):
    made = Project(folder)
    made.write("model.py", OWN[kind])
    shutil.copy(ROOT / "Snakefile", folder)
    torch.manual_seed(0)
    made.net = runpy.run_path("model.py")["Mine"](Path()).build()
    if kind == "ssdlite":  # Its batch norms learn what its own random weights give, or nothing would reach the heads.
        for module in made.net.modules():
            module.momentum = 1.0
        pixels = torch.stack(
            [torch.tensor(np.asarray(scene(seed, (320, 320))[0])).permute(2, 0, 1) for seed in range(8)]
        )
        with torch.no_grad():
            made.net.head(list(made.net.train().backbone(pixels / 127.5 - 1).values()))
    else:
        tiny.randomise(made.net)
    torch.save(made.net.eval().state_dict(), "net.pt")
    rows = Path(samples("mask" if kind == "u-net" else "boxes")).read_text().splitlines()
    for name, own in (("calibration", rows[:3]), ("evaluation", rows[3:])):
        made.write(f"scenes/{name}.jsonl", "\n".join(own))
    files = {name: f"scenes/{name}.jsonl" for name in ("calibration", "evaluation")}
    model = {"task": "model.py:Mine", "checkpoints": "net.pt", **files}
    made.write("config.yaml", json.dumps({"models": {"mine": model}, "graphs": {"net": {"model": "mine"}}}))
    return made


def ship(project, target, recipe="fp32", **settings):
    """Builds the release `app` of all the project's graphs, and gives its report."""
    return project.ship(target, None, None, graphs=dict.fromkeys(project.settings()["graphs"], recipe), **settings)
