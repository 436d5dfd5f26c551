"""Writes a seeded checkpoint and random samples, to stand in for yours."""

from pathlib import Path

import numpy as np
import torch
from model import Net

if __name__ == "__main__":
    torch.manual_seed(0)
    Path("checkpoints").mkdir(exist_ok=True)
    torch.save(Net().state_dict(), "checkpoints/step_0.pt")
    draw = np.random.default_rng(0)
    for name in ("calibration", "evaluation"):
        Path("data", name).mkdir(parents=True, exist_ok=True)
        for index in range(12):
            np.save(f"data/{name}/{index}.npy", draw.normal(size=(draw.integers(4, 65), 16)).astype(np.float32))
