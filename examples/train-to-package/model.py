"""Tells a sine wave from a square wave and a sawtooth."""

from torch import Tensor, nn

from edgekiln.tasks.own_model import Input, OwnModel, Sample

SHAPES = ["sine", "square", "sawtooth"]


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(1, 16, 5, padding=2), nn.ReLU(), nn.Conv1d(16, 32, 5, padding=2), nn.ReLU()
        )
        self.head = nn.Linear(32, len(SHAPES))

    def forward(self, wave: Tensor) -> Tensor:
        return self.head(self.layers(wave[:, None]).mean(-1))


class Waves(OwnModel):
    inputs = {"wave": Input("batch", "length")}
    outputs = ["logits"]
    gives_labels = True

    def build(self) -> nn.Module:
        return Net()

    def score(self, outputs: dict, sample: Sample) -> float:
        """A sample's reference is the name of its subfolder."""
        return float(SHAPES[outputs["logits"].argmax()] == sample.reference)
