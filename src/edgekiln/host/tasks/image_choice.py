"""Joins a vision tower and a text graph, and reads a probability for each option of a question."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jinja2 import TemplateError
from pydantic import BaseModel, ConfigDict

from edgekiln.config.section import Section
from edgekiln.errors import KilnError, first_line, nearest
from edgekiln.host.base import Host
from edgekiln.host.files import EMBEDDINGS, HOST_FILE, AnyHostFile
from edgekiln.host.functions import Functions, padded
from edgekiln.host.images import Picture, read_image
from edgekiln.host.runner import Runner
from edgekiln.host.text import clock

Processed = dict[str, np.ndarray]  # Under the names that the stock model takes.
_REMEMBERED = 64  # Tiles whose tokens are kept for the next question.
_TURNS = ("system", "history", "template_options")


POSITIONS = "positions.npy"
ROTARY = "rotary.npy"
READOUT = "readout.npy"
PROCESSOR = "processor"


class Turn(Section):
    role: Literal["user", "assistant"]
    content: str


class Asking(BaseModel):
    """Says how a question is put. docs/image-choice.md describes these as the keys of `choice`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    template: str
    system: str | None = None
    history: list[Turn] = []
    template_options: dict[str, Any] = {}
    answer_prefix: str
    labels: list[str]
    temperature: float


class VisionFile(AnyHostFile):
    patch: int  # Pixels a side.
    merge: int  # So many patches a side become one token.
    positions: Literal["nearest", "bilinear"]  # How positions.npy is laid over an image's grid.


class ChoiceFile(AnyHostFile):
    choice: Asking
    image_id: int
    rotary_scale: float


def prompt_text(processor: Any, settings: Asking, images: int, question: str, options: Sequence[str]) -> str:
    lines = "\n".join(f"{label}. {option}" for label, option in zip(settings.labels, options, strict=False))
    text = {"type": "text", "text": settings.template.format(question=question, options=lines)}
    messages = [{"role": role, "content": [{"type": "text", "text": said}]} for role, said in _earlier(settings)]
    messages.append({"role": "user", "content": [*[{"type": "image"}] * images, text]})
    # A model that reasons aloud would begin with that, and not with the label.
    direct = {"enable_thinking": False} if "enable_thinking" in str(processor.chat_template) else {}
    if unknown := [name for name in settings.template_options if name not in str(processor.chat_template)]:
        raise KilnError(f"The chat template has no switch '{unknown[0]}'. Remove it from `template_options`.")
    try:
        with clock.in_transformers():
            switches = direct | settings.template_options
            prompt = processor.apply_chat_template(messages, add_generation_prompt=True, **switches)
    except TemplateError as error:
        raise KilnError(
            f"The chat template refuses these turns ({first_line(error)}). Check `system` and `history`."
        ) from error
    return prompt + settings.answer_prefix


def _earlier(settings: Asking) -> list[tuple[str, str]]:
    system = [] if settings.system is None else [("system", settings.system)]
    return [*system, *((turn.role, turn.content) for turn in settings.history)]


def process(
    processor: Any, settings: Asking, images: Sequence[Picture], question: str, options: Sequence[str]
) -> Processed:
    if isinstance(options, str) or len(options) < 2 or not images:
        raise KilnError("A question needs an image and a list of two or more options.")
    if len(options) > len(settings.labels):
        raise KilnError(
            f"The question has {len(options)} options, and the readout has {len(settings.labels)} rows. "
            "Give fewer, or extend `choice.labels` or `choice.readout`."
        )
    added = processor.tokenizer.added_tokens_decoder.values()
    for control in (token.content for token in added if token.special):
        if any(control in text for text in (question, *options, *(said for _, said in _earlier(settings)))):
            raise KilnError(f"The text holds {control}, which the model would take for a control token. Reword it.")
    text = prompt_text(processor, settings, len(images), question, options)
    pictures = [read_image(image) for image in images]
    first = processor.tokenizer.bos_token
    try:
        given = processor(
            text=[text],
            images=[pictures],
            add_special_tokens=not (first and text.startswith(first)),
            return_tensors="np",
        )
    except ValueError as error:
        raise KilnError(f"The model's processor refuses an image ({first_line(error)}). Crop or scale it.") from error
    return {name: np.asarray(values) for name, values in given.items()}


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


@dataclass(frozen=True)
class Decision:
    probabilities: np.ndarray
    tokens: int  # Of the whole prompt.
    image_tokens: int
    hidden: np.ndarray  # Of the last position.


def probabilities(hidden: np.ndarray, readout: np.ndarray, temperature: float) -> np.ndarray:
    """Computes the options' probabilities in float64. The last column of `readout` is the bias."""
    scores = readout.astype(np.float64) @ np.append(hidden.astype(np.float64), 1) / temperature
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()


def check_length(tokens: int, largest: int) -> None:
    if tokens > largest:
        raise KilnError(
            f"The prompt has {tokens} tokens with its images, and the largest bucket is {largest}. Add a bucket to the "
            "text graph, use fewer images or words, or make images take fewer tokens with `choice.processor`."
        )


class ChoiceHost(Host):
    def __init__(self, folder: Path, runner: Runner, *, encoder: VisionHost, truncate: bool = False) -> None:
        super().__init__(runner)
        self.functions = Functions(runner)
        self.vision, self.settings = encoder, ChoiceFile.load(folder / HOST_FILE)
        self.processor = read_processor(folder / PROCESSOR)
        self._table = np.load(folder / EMBEDDINGS, mmap_mode="r")
        self._readout, self._rotary = np.load(folder / READOUT), np.load(folder / ROTARY)

    def choose(
        self, images: Picture | Sequence[Picture], question: str, options: Sequence[str], **turns: Any
    ) -> np.ndarray:
        """Gives a probability for each option. `turns` may replace `system`, `history` and `template_options`."""
        return self.decide(images, question, options, **turns).probabilities

    def decide(
        self, images: Picture | Sequence[Picture], question: str, options: Sequence[str], **turns: Any
    ) -> Decision:
        """Gives what `choose` gives, with the tokens used."""
        listed = images if isinstance(images, Sequence) and not isinstance(images, str) else [images]
        processed = process(self.processor, self._asking(turns), listed, question, options)
        ids, hidden = processed["input_ids"][0], self.last_hidden(processed)
        shares = probabilities(hidden, self._readout[: len(options)], self.settings.choice.temperature)
        return Decision(shares, len(ids), int((ids == self.settings.image_id).sum()), hidden)

    def warm(self) -> None:
        """Loads every function. Call it at start-up, so that no question has to wait for that."""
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
        """Gives what `edgekiln run` prints."""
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

    def _asking(self, turns: dict[str, Any]) -> Asking:
        if unknown := turns.keys() - _TURNS:
            raise KilnError(f"A question has no '{min(unknown)}'. {nearest(min(unknown), _TURNS)}")
        try:
            return Asking.model_validate(self.settings.choice.model_dump() | turns)
        except ValueError as error:
            raise KilnError(
                '`system` is a text, and `history` a list of {"role": "user", "content": "..."}.'
            ) from error

    def _places(self, is_image: np.ndarray, tiles: Sequence[Tile]) -> np.ndarray:
        """Gives the positions, [tokens, axes].

        With three axes, an image's tokens share a time, and count rows and columns from there.
        """
        axes, merge = len(self._rotary), self.vision.settings.merge
        if axes == 1:
            return np.arange(len(is_image))[:, None]
        places, now, waiting = list[np.ndarray](), 0, iter(tiles)
        while len(places) < len(is_image):
            own = next(waiting).places[:: merge**2] // merge if is_image[len(places)] else np.zeros((1, 2), int)
            places += list(now + np.pad(own, [(0, 0), (1, 0)]))
            now += own.max() + 1
        return np.array(places)


def read_processor(folder: Path, settings: Mapping[str, Any] | None = None) -> Any:
    from edgekiln.compat.transformers import image_text_processor

    try:
        processor = image_text_processor(folder, settings or {})
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise KilnError(
            f"{folder}: has no usable processor ({first_line(error)}). Save one into `source`, and check "
            "`choice.processor`."
        ) from error
    if not processor.chat_template:
        raise KilnError(f"{folder}: its processor has no chat template. Save chat_template.jinja into `source`.")
    return processor
