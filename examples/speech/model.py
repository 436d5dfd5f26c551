"""A small CTC model on fbank features, and the task that ships it."""

import torch
from torch import nn

from edgekiln.tasks.ctc import FbankCtc

TOKENS = ["<blk>", " ", *"abcdefghijklmnopqrstuvwxyz"]
WIDTH = 128


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Conv1d(WIDTH, WIDTH, 9, padding=4, groups=WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 3 * WIDTH), nn.GELU(), nn.Linear(3 * WIDTH, WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.mlp(self.norm(self.mix(x.transpose(1, 2)).transpose(1, 2)))


class Recogniser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.subsample = nn.Sequential(
            nn.Conv1d(80, WIDTH, 5, stride=2, padding=2),
            nn.GELU(),
            nn.Conv1d(WIDTH, WIDTH, 5, stride=2, padding=2),
        )
        self.blocks = nn.Sequential(*(Block() for _ in range(4)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, len(TOKENS))

    def forward(self, x: torch.Tensor, x_lens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # [batch, frames, 80] -> [batch, frames / 4, WIDTH]. The logarithms lie around -7.
        hidden = self.subsample(((x + 7) / 5).transpose(1, 2)).transpose(1, 2)
        return self.head(self.blocks(hidden)).log_softmax(-1), (x_lens + 3) // 4


class Commands(FbankCtc):
    subsampling_factor = 4

    def build(self) -> nn.Module:
        return Recogniser()
