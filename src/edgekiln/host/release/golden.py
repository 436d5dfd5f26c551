"""Stores one recorded call of each function, to be replayed wherever the release ends up."""

from pathlib import Path

import numpy as np

from edgekiln.host.runner import Arrays

_LARGEST_BYTES = 4e6  # A larger input is a canvas or a cache that is mostly empty, and is compressed.


def save_golden(folder: Path, function: str, inputs: Arrays, outputs: Arrays) -> None:
    for side, arrays in (("inputs", inputs), ("outputs", outputs)):
        (folder / function / side).mkdir(parents=True)
        for name, array in arrays.items():
            if side == "inputs" and array.nbytes > _LARGEST_BYTES:
                np.savez_compressed(folder / function / side / f"{name}.npz", np.ascontiguousarray(array))
            else:
                np.save(folder / function / side / f"{name}.npy", np.ascontiguousarray(array))


def load_golden(folder: Path, function: str, side: str) -> Arrays:
    paths = sorted((folder / function / side).glob("*.np[yz]"))
    return {path.stem: np.load(path)["arr_0"] if path.suffix == ".npz" else np.load(path) for path in paths}
