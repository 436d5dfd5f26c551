"""Your model, as edgekiln sees it. Replace Net, `inputs` and `outputs`, and name your files in config.yaml."""

from torch import Tensor, nn

from edgekiln.tasks.own_model import Input, Mask, OwnModel


class Net(nn.Module):
    """A stand-in that classifies a sequence of frames. Yours can be imported from your training code."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(16, 32, 3, padding=1), nn.BatchNorm1d(32), nn.ReLU())
        self.head = nn.Linear(32, 4)

    def forward(self, frames: Tensor, mask: Tensor) -> Tensor:
        hidden = self.layers((frames * mask[..., None]).mT).mT
        return self.head((hidden * (mask / mask.sum(1, keepdim=True))[..., None]).sum(1))


class Mine(OwnModel):
    # "length" is padded to a bucket, or dynamic. The host fills a Mask with 1 on real positions and 0 on padding.
    inputs = {"frames": Input("batch", "length", 16), "mask": Mask()}
    outputs = ["logits"]
    gives_labels = True  # The gate then also compares the best label.

    def build(self) -> nn.Module:
        return Net()

    # Optional:
    # def forward(self, model, frames, mask): if the module is not simply called with the inputs.
    # def read(self, sample): if a sample is not a .npy or .npz file. It has `files`, `text` and `reference`.
    # def score(self, outputs, sample): a metric of your own, for `gates: {score: ...}`.
