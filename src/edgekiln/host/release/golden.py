"""Stores one recorded call of each function, to be replayed wherever the release ends up."""

from pathlib import Path

import numpy as np

from edgekiln.host.runner import Arrays


def save_golden(folder: Path, function: str, inputs: Arrays, outputs: Arrays) -> None:
    for side, arrays in (("inputs", inputs), ("outputs", outputs)):
        (folder / function / side).mkdir(parents=True)
        for name, array in arrays.items():
            np.save(folder / function / side / f"{name}.npy", np.ascontiguousarray(array))


def load_golden(folder: Path, function: str, side: str) -> Arrays:
    return {path.stem: np.load(path) for path in sorted((folder / function / side).glob("*.npy"))}
