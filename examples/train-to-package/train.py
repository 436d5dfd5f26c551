"""Trains Net, and saves a checkpoint every 20 steps."""

import argparse
from pathlib import Path

import numpy as np
import torch
from model import Net

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--steps", type=int, required=True)
    options = parser.parse_args()

    torch.manual_seed(0)
    net, data = Net(), np.load(options.data)
    waves, labels = torch.tensor(data["waves"]), torch.tensor(data["labels"])
    optimizer = torch.optim.Adam(net.parameters(), options.lr)
    options.run.mkdir()
    for step in range(1, options.steps + 1):
        batch = torch.randint(len(waves), (32,))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(waves[batch]), labels[batch]).backward()
        optimizer.step()
        if step % 20 == 0:
            torch.save(net.state_dict(), options.run / f"step_{step}.pt")
