"""Gives each frame of a sequence a label."""

from torch import nn

from edgekiln.tasks.own_model import Input, OwnModel


class FrameTagger(OwnModel):
    inputs = {"frames": Input("batch", "length", 16)}
    outputs = ["logits"]
    gives_labels = True

    def build(self) -> nn.Module:
        return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 5))
