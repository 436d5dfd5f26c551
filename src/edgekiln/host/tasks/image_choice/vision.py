"""Runs the vision tower of an image-choice model, on the tiles that its processor cuts."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host.base import Host
from edgekiln.host.files import HOST_FILE, AnyHostFile
from edgekiln.host.functions import Functions, padded
from edgekiln.host.runner import Runner

_REMEMBERED = 64  # Tiles whose tokens are kept for the next question.
POSITIONS = "positions.npy"
ROTARY = "rotary.npy"


class VisionFile(AnyHostFile):
    patch: int  # Pixels a side.
    merge: int  # So many patches a side become one token.
    positions: Literal["nearest", "bilinear"]  # How positions.npy is laid over an image's grid.


@dataclass(frozen=True)
class Tile:
    """Holds what the tower sees at once. The patches that are merged into one token lie next to each other."""

    patches: np.ndarray  # [count, values]
    valid: np.ndarray  # [count]
    grid: tuple[int, int]  # The rows and columns of patches that the image covers.
    places: np.ndarray  # [count, 2]: each patch's row and column.


def tiles(processed: Mapping[str, np.ndarray], patch: int, merge: int) -> Iterator[Tile]:
    """A processor gives either each image's patches with its grid, or square pieces of the images."""
    pixels = processed["pixel_values"]
    if "image_grid_thw" in processed:
        grids = processed["image_grid_thw"]
        for (_, rows, columns), own in zip(grids, np.split(pixels, grids.prod(1).cumsum()[:-1]), strict=True):
            yield Tile(own, np.ones(len(own), bool), (rows, columns), _places(rows, columns, merge))
        return
    masks = processed.get("pixel_attention_mask", np.ones_like(pixels[:, :, 0]))
    for piece, mask in zip(pixels[0], masks[0], strict=True):
        rows, columns = mask.shape[0] // patch, mask.shape[1] // patch
        places = _places(rows, columns, merge)
        cut = piece.reshape(-1, rows, patch, columns, patch).transpose(1, 3, 0, 2, 4)[*places.T]
        valid = mask.reshape(rows, patch, columns, patch).any((1, 3))
        yield Tile(cut.reshape(len(places), -1), valid[*places.T], (valid[:, 0].sum(), valid[0].sum()), places)


def rotary_rows(places: np.ndarray, frequencies: np.ndarray, scale: float = 1.0) -> dict[str, np.ndarray]:
    """`frequencies` is [axes, size], and each of its columns belongs to one axis."""
    angles = places.astype(np.float32) @ frequencies
    return {"cos": np.cos(angles) * scale, "sin": np.sin(angles) * scale}


class VisionHost(Host):
    """Runs a vision tower: patches, their positions and a mask go in, and image tokens come out."""

    input_meanings = {
        "patches": "the processor's patches, with those that become one token next to each other",
        "positions": f"each patch's row of `{POSITIONS}`, which is laid over the image's grid as `host.json` says",
        "cos": f"the cosine of each patch's row and column times `{ROTARY}`",
        "sin": "likewise, the sine",
        "key_valid": "1 on patches and 0 on padding",
    }

    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        super().__init__(runner)
        self.functions = Functions(runner)
        self.settings = VisionFile.load(folder / HOST_FILE)
        self._positions = np.load(folder / POSITIONS)  # [side, side, width]
        self._rotary = np.load(folder / ROTARY) if (folder / ROTARY).exists() else None
        self._encoded: dict[bytes, np.ndarray] = {}

    def tiles(self, processed: Mapping[str, np.ndarray]) -> list[Tile]:
        found = list(tiles(processed, self.settings.patch, self.settings.merge))
        for tile in found:
            check_budget(tile, self.functions.longest)
        return found

    def encode(self, tile: Tile) -> np.ndarray:
        """Gives an image's features, float32 [tokens, width].

        The tower runs once for an image that is asked about again.
        """
        key = hashlib.sha256(tile.patches.tobytes() + tile.valid.tobytes() + tile.places.tobytes()).digest()
        self._encoded[key] = self._encoded.pop(key) if key in self._encoded else self.run(tile)
        if len(self._encoded) > _REMEMBERED:
            del self._encoded[next(iter(self._encoded))]
        return self._encoded[key]

    def run(self, tile: Tile, length: int | None = None, *, junk: bool = False) -> np.ndarray:
        count = len(tile.patches)
        length = length or self.functions.length_for(count) or count
        rows = {"patches": tile.patches, "positions": self._position_rows(tile)}
        rows |= {} if self._rotary is None else rotary_rows(tile.places, self._rotary)
        inputs = {name: padded(values, length, junk=junk)[None] for name, values in rows.items()}
        features = self.functions.call(length, inputs | {"key_valid": padded(tile.valid, length)[None]})["features"]
        return features[0, : count // self.settings.merge**2].astype(np.float32)

    def _position_rows(self, tile: Tile) -> np.ndarray:
        side, grid = len(self._positions), np.array(tile.grid, np.float32)
        if self.settings.positions == "nearest":
            # In float32 as in the model, since a patch on a boundary goes where the rounding sends it.
            boundaries = (np.arange(1, side) / side).astype(np.float32)
            cells = np.searchsorted(boundaries, tile.places.astype(np.float32) * (1 / grid), "right")
            return self._positions[*(cells * tile.valid[:, None]).T]
        exact = tile.places * (side - 1) / np.maximum(grid - 1, 1)
        low = exact.astype(int)
        (top, left), (bottom, right) = low.T, np.minimum(low + 1, side - 1).T
        down, across = (exact - low).T[..., None]
        upper = self._positions[top, left] * (1 - across) + self._positions[top, right] * across
        lower = self._positions[bottom, left] * (1 - across) + self._positions[bottom, right] * across
        return upper * (1 - down) + lower * down


def check_budget(tile: Tile, largest: int) -> None:
    if len(tile.patches) > largest:
        raise KilnError(
            f"An image has {len(tile.patches)} patches, and the largest budget is {largest}. Add a bucket to the "
            "vision graph, or let the processor scale images down with `choice.processor.size`."
        )


def _places(rows: int, columns: int, merge: int) -> np.ndarray:
    blocks = np.indices((rows, columns)).reshape(2, rows // merge, merge, columns // merge, merge)
    return blocks.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
