"""Writes seeded waves: one array to train on, and a folder for each label to calibrate and to evaluate on."""

from pathlib import Path

import numpy as np

SHAPES = {
    "sine": np.sin,
    "square": lambda phase: np.sign(np.sin(phase)),
    "sawtooth": lambda phase: phase / np.pi % 2 - 1,
}
draw = np.random.default_rng(0)


def wave(shape: str) -> np.ndarray:
    phase = draw.uniform(0.3, 0.7) * np.arange(64) + draw.uniform(0, 2 * np.pi)
    return (SHAPES[shape](phase) + draw.normal(0, 0.05, 64)).astype(np.float32)


if __name__ == "__main__":
    np.savez("data/training.npz", waves=[wave(shape) for shape in [*SHAPES] * 100], labels=[0, 1, 2] * 100)
    for folder in (Path("data", name, shape) for name in ("calibration", "evaluation") for shape in SHAPES):
        folder.mkdir(parents=True)
        for index in range(8):
            np.save(folder / f"{index}.npy", wave(folder.name))
