"""Builds a small member of each of timm's and torchvision's families."""

import timm
import torchvision
from timm.models import convnext, efficientvit_mit, metaformer, regnet, resnet
from torch import nn
from torchvision.models import detection, segmentation


def _renamed(trunk):
    trunk.return_layers = {"layer1": "low", "layer2": "high"}
    return trunk


def _timm(name, **settings):
    return lambda: timm.create_model(name, num_classes=10, **settings)


def _torchvision(name, **settings):
    return lambda: torchvision.models.get_model(name, num_classes=10, **settings)


def _thin_resnet(**settings):
    return resnet.ResNet(resnet.Bottleneck, (1, 1, 1, 1), num_classes=10, channels=(8, 16, 16, 32), **settings)


def _trunk():
    whole = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])
    return torchvision.models._utils.IntermediateLayerGetter(whole, {"layer1": "low", "layer2": "out"})


class _RetinaNetTrunk(nn.Module):
    """A feature pyramid and the box head: all that comes before decoding and suppression."""

    def __init__(self):
        super().__init__()
        self.body, self.pyramid = _trunk(), torchvision.ops.FeaturePyramidNetwork([64, 128], 32)
        self.head = detection.retinanet.RetinaNetRegressionHead(32, 3)

    def forward(self, image):
        return self.head(list(self.pyramid(self.body(image)).values()))


class _Segmenter(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        return self.model(image)["out"]


_VIT = {"img_size": 64, "embed_dim": 32, "depth": 2, "num_heads": 2}
_STAGES = {"depths": (1, 1, 1, 1)}
_SWIN = {"img_size": 64, "embed_dim": 16, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4}
VISION = {
    "beit": _timm("beit_base_patch16_224", **_VIT),
    "cait": _timm("cait_xxs24_224", **_VIT),
    "convmixer": lambda: timm.models.ConvMixer(32, 2, num_classes=10),
    "convnext": lambda: convnext.ConvNeXt(num_classes=10, dims=(16, 16, 32, 32), **_STAGES),
    "convnextv2": lambda: convnext.ConvNeXt(num_classes=10, dims=(16, 16, 32, 32), use_grn=True, **_STAGES),
    "deeplabv3": lambda: _Segmenter(segmentation.DeepLabV3(_trunk(), segmentation.deeplabv3.DeepLabHead(128, 5))),
    "deit": _timm("deit_tiny_distilled_patch16_224", **_VIT),
    "densenet": lambda: torchvision.models.DenseNet(8, (2, 2), 16, num_classes=10),
    "edgenext": _timm("edgenext_xx_small", depths=(1, 2, 1, 1)),
    "efficientnet": _timm("test_efficientnet"),
    "efficientvit": lambda: efficientvit_mit.EfficientVit(
        widths=(8, 16, 16, 32, 32), depths=(1, 1, 1, 1, 1), head_dim=16, head_widths=(32, 32), num_classes=10
    ),
    "eva02": _timm("eva02_tiny_patch14_224", **_VIT | {"patch_size": 16}),
    "fcn": lambda: _Segmenter(segmentation.FCN(_trunk(), segmentation.fcn.FCNHead(128, 5))),
    "focalnet": lambda: timm.models.FocalNet(num_classes=10, embed_dim=16, **_STAGES),
    "ghostnet": _timm("ghostnet_050"),
    "levit": _timm("levit_128s", img_size=64, depth=(1, 1, 1)),
    "lraspp": lambda: _Segmenter(segmentation.LRASPP(_renamed(_trunk()), 64, 128, 5)),
    "maxvit": lambda: torchvision.models.MaxVit((64, 64), 16, 4, [16, 32], [1, 1], 8, 0.0, num_classes=10),
    "mlp_mixer": lambda: timm.models.MlpMixer(num_classes=10, img_size=64, num_blocks=2, embed_dim=32),
    "mobilenetv2": _torchvision("mobilenet_v2", inverted_residual_setting=[[1, 16, 1, 1], [4, 24, 2, 2]]),
    "mobilenetv3": _timm("tf_mobilenetv3_small_075"),
    "mobilevit": _timm("mobilevit_xxs"),
    "nfnet": _timm("test_nfnet"),
    "poolformer": lambda: metaformer.MetaFormer(num_classes=10, dims=(16, 16, 32, 32), **_STAGES),
    "pvt_v2": _timm("pvt_v2_b0", **_STAGES),
    "regnet": lambda: regnet.RegNet(
        regnet.RegNetCfg(depth=4, w0=16, wa=24, wm=1.5, group_size=8, se_ratio=0.25), num_classes=10
    ),
    "resnet": _thin_resnet,
    "resnet_blurpool": lambda: _thin_resnet(aa_layer=timm.layers.BlurPool2d, block_args={"attn_layer": "eca"}),
    "retinanet": _RetinaNetTrunk,
    "shufflenet": lambda: torchvision.models.ShuffleNetV2([2, 2, 2], [8, 16, 32, 32, 64], num_classes=10),
    "squeezenet": _torchvision("squeezenet1_1"),
    "swin": _timm("swin_tiny_patch4_window7_224", **_SWIN),
    "swinv2": _timm("swinv2_tiny_window8_256", **_SWIN),
    "vit": _timm("vit_tiny_patch16_224", **_VIT),
    "xcit": _timm("xcit_nano_12_p16_224", **_VIT),
}
