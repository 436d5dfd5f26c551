"""Joins a vision tower and a text graph, and reads a probability for each option of a question."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgekiln.config.choice import Choice
from edgekiln.errors import KilnError, nearest
from edgekiln.host.files import EMBEDDINGS, HOST_FILE, PROCESSOR, READOUT, ROTARY, ChoiceFile
from edgekiln.host.functions import Functions, padded
from edgekiln.host.images import Picture, read_processor
from edgekiln.host.prompts import Processed, process
from edgekiln.host.runner import Runner
from edgekiln.host.vision import Tile, VisionHost, rotary_rows

_TURNS = ("system", "history", "template_options")


@dataclass(frozen=True)
class Decision:
    probabilities: np.ndarray
    tokens: int  # Of the whole prompt.
    image_tokens: int
    hidden: np.ndarray  # Of the last position.


def probabilities(hidden: np.ndarray, readout: np.ndarray, temperature: float) -> np.ndarray:
    """In float64. The last column of `readout` is the bias."""
    scores = readout.astype(np.float64) @ np.append(hidden.astype(np.float64), 1) / temperature
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()


def check_length(tokens: int, largest: int) -> None:
    if tokens > largest:
        raise KilnError(
            f"The prompt has {tokens} tokens with its images, and the largest bucket is {largest}. Add a bucket to the "
            "text graph, use fewer images or words, or make images take fewer tokens with `choice.processor`."
        )


class ChoiceHost:
    def __init__(self, folder: Path, runner: Runner, *, encoder: VisionHost, truncate: bool = False) -> None:
        self.runner, self.executed_by, self.functions = runner, runner.executed_by, Functions(runner)
        self.vision, self.settings = encoder, ChoiceFile.load(folder / HOST_FILE)
        self.processor = read_processor(folder / PROCESSOR)
        self._table = np.load(folder / EMBEDDINGS, mmap_mode="r")
        self._readout, self._rotary = np.load(folder / READOUT), np.load(folder / ROTARY)

    def choose(
        self, images: Picture | Sequence[Picture], question: str, options: Sequence[str], **turns: Any
    ) -> np.ndarray:
        """A probability for each option. `turns` may replace `system`, `history` and `template_options`."""
        return self.decide(images, question, options, **turns).probabilities

    def decide(
        self, images: Picture | Sequence[Picture], question: str, options: Sequence[str], **turns: Any
    ) -> Decision:
        """The same, with the tokens used."""
        listed = images if isinstance(images, Sequence) and not isinstance(images, str) else [images]
        processed = process(self.processor, self._asking(turns), listed, question, options)
        ids, hidden = processed["input_ids"][0], self.last_hidden(processed)
        shares = probabilities(hidden, self._readout[: len(options)], self.settings.choice.temperature)
        return Decision(shares, len(ids), int((ids == self.settings.image_id).sum()), hidden)

    def warm(self) -> None:
        """Call it at start-up, so that no question waits for a function to load."""
        self.vision.functions.warm()
        self.functions.warm()

    def last_hidden(self, processed: Processed, length: int | None = None, *, junk: bool = False) -> np.ndarray:
        ids = processed["input_ids"][0]
        tiles = self.vision.tiles(processed) if "pixel_values" in processed else []
        check_length(len(ids), self.functions.longest)
        length = length or self.functions.length_for(len(ids)) or len(ids)
        hidden, is_image = self._table[ids].astype(np.float32), ids == self.settings.image_id
        if tiles:
            features = np.concatenate([self.vision.encode(tile) for tile in tiles])
            if len(features) != is_image.sum():
                raise KilnError(
                    f"The processor gives the images {is_image.sum()} tokens, and the tower makes {len(features)}. "
                    "Make `image_seq_len` and the image size under `choice.processor` agree."
                )
            hidden[is_image] = features
        rows = {"hidden": hidden} | rotary_rows(self._places(is_image, tiles), self._rotary, self.settings.rotary_scale)
        inputs = {name: padded(values, length, junk=junk)[None] for name, values in rows.items()}
        order = np.arange(length)[None]
        inputs |= {"key_valid": order < len(ids), "last_onehot": order == len(ids) - 1}
        return self.functions.call(length, inputs)["last_hidden"][0].astype(np.float32)

    def answer(self, text: str) -> dict[str, Any]:
        """What `edgekiln run` prints."""
        try:
            asked = json.loads(text)
            turns = {key: asked[key] for key in _TURNS if key in asked}
            decision = self.decide(asked["images"], asked["text"], asked["options"], **turns)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise KilnError(
                'That is no question. Write {"images": ["a.png"], "text": "...", "options": ["...", "..."]}.'
            ) from error
        return {
            "choice": asked["options"][decision.probabilities.argmax()],
            "probabilities": decision.probabilities.tolist(),
            "tokens": decision.tokens,
            "image_tokens": decision.image_tokens,
        }

    def _asking(self, turns: dict[str, Any]) -> Choice:
        if unknown := turns.keys() - _TURNS:
            raise KilnError(f"A question has no '{min(unknown)}'. {nearest(min(unknown), _TURNS)}")
        try:
            return Choice.model_validate(self.settings.choice.model_dump() | turns)
        except ValueError as error:
            raise KilnError(
                '`system` is a text, and `history` a list of {"role": "user", "content": "..."}.'
            ) from error

    def _places(self, is_image: np.ndarray, tiles: Sequence[Tile]) -> np.ndarray:
        """[tokens, axes]. With three, an image's tokens share a time, and count rows and columns from there."""
        axes, merge = len(self._rotary), self.vision.settings.merge
        if axes == 1:
            return np.arange(len(is_image))[:, None]
        places, now, waiting = list[np.ndarray](), 0, iter(tiles)
        while len(places) < len(is_image):
            own = next(waiting).places[:: merge**2] // merge if is_image[len(places)] else np.zeros((1, 2), int)
            places += list(now + np.pad(own, [(0, 0), (1, 0)]))
            now += own.max() + 1
        return np.array(places)
