"""Small modules, each with one habit of everyday PyTorch that converters stumble on."""

from dataclasses import make_dataclass

import torch
from torch import nn
from torch.nn import functional

CASES = {}  # A name, to the module's class and the shape of one sample.
_Scores = make_dataclass("Scores", ["logits"])


class _Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.conv = nn.Linear(12, 12), nn.Linear(12, 12), nn.Conv2d(3, 8, 3, padding=1)
        self.conv3d, self.norm3d = nn.Conv3d(3, 8, 3, padding=1), nn.BatchNorm3d(8)


def _idiom(*shape):
    def register(forward):
        CASES[forward.__name__] = type(forward.__name__, (_Layers,), {"forward": forward}), shape
        return forward

    return register


@_idiom(3, 8, 8)
def slice_assignment(self, x):
    boxes = self.conv(x).flatten(2).transpose(1, 2).sigmoid()
    centres = boxes[..., 0:2]
    centres *= 3
    boxes[..., 2:4] = boxes[..., 2:4].square()
    boxes[:, ::2, 5] = 0
    return boxes + centres.sum(-1, keepdim=True)


@_idiom(3, 8, 8)
def grid_sample(self, x):
    features = self.conv(x)
    return functional.grid_sample(features, features[:, :2].movedim(1, -1).tanh() / 2, align_corners=False)


@_idiom(10, 12)
def fft(self, x):
    spectrum = torch.fft.rfft(self.left(x))
    return torch.fft.irfft(spectrum * torch.fft.rfft(self.right(x)), n=12) + spectrum.abs().mean(-1, keepdim=True)


@_idiom(3, 8, 8)
def shifted_windows(self, x):
    grid = self.conv(x).movedim(1, -1).roll((-1, -1), (1, 2))
    windows = grid.reshape(-1, 2, 4, 2, 4, 8).transpose(2, 3).reshape(-1, 16, 8)
    mixed = torch.einsum("wqc,wkc->wqk", windows, windows).softmax(-1) @ windows
    return mixed.reshape(x.shape[0], 64, 8)


@_idiom(3, 4, 6, 6)
def conv3d(self, x):
    pooled = functional.max_pool3d(self.norm3d(self.conv3d(x)).relu(), 2)
    return functional.adaptive_avg_pool3d(pooled, 1).flatten(1)


@_idiom(10, 12)
def nan_guard(self, x):
    hidden = self.left(x)
    if not hidden.isfinite().all():
        hidden = hidden.nan_to_num()
    assert hidden.abs().max() < 1e3, "it has diverged"
    return self.right(hidden)


@_idiom(10, 12)
def sorting(self, x):
    hidden = self.left(x)
    return hidden.sort(descending=True).values / hidden.std(-1, keepdim=True)


@_idiom(10, 12)
def relative_shift(self, x):
    scores = functional.pad(self.left(x) @ self.right(x).transpose(1, 2), (0, 9))
    return scores.as_strided((x.shape[0], 10, 10), (190, 18, 1), 9)


@_idiom(10, 12)
def dataclass_result(self, x):
    return _Scores(self.left(x))
