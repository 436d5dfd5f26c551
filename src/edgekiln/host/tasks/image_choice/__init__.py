"""Joins a vision tower and a text graph, and reads a probability for each option of a question."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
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
from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import Runner
from edgekiln.host.tasks.image_choice.vision import ROTARY, Tile, VisionHost, rotary_rows
from edgekiln.host.text import clock
from edgekiln.host.vectors import Input, Observed, tied_labels

Processed = dict[str, np.ndarray]  # Under the names that the stock model takes.
_TURNS = ("system", "history", "template_options")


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
    input_meanings = {
        "hidden": f"each token's row of `{EMBEDDINGS}`, with the tower's `features` in place of the image tokens",
        "cos": f"the cosine of each token's position times `{ROTARY}`, times `rotary_scale`",
        "sin": "likewise, the sine",
        "key_valid": "1 on tokens and 0 on padding",
        "last_onehot": "1 on the last token",
    }

    def __init__(self, folder: Path, runner: Runner, *, encoder: VisionHost, truncate: bool = False) -> None:
        super().__init__(runner)
        self.functions = Functions(runner)
        self.vision, self.settings = encoder, ChoiceFile.load(folder / HOST_FILE)
        self.processor = read_processor(folder / PROCESSOR)
        self._table = np.load(folder / EMBEDDINGS, mmap_mode="r")
        self._readout, self._rotary = np.load(folder / READOUT), np.load(folder / ROTARY)

    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        return [
            f"Put the question into the `template` of `host.json`, and that into the chat template in `{PROCESSOR}/`.",
            f"An option's score is its row of `{READOUT}` times `last_hidden` with a 1 appended. The probabilities are "
            "the softmax of the scores over `temperature`.",
        ]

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

    def observe(self, given: Input, folder: Path) -> Observed:
        asked = self.settings.choice
        processed = process(self.processor, asked, [folder / str(given.file)], given.text, given.options)
        hidden = self.last_hidden(processed)
        logits = self._readout[: len(given.options)] @ np.append(hidden, 1)
        return Observed(
            {"last_hidden": hidden},
            ids=processed["input_ids"][0].tolist(),
            answer=[given.options[int(logits.argmax())]],
            ties=partial(tied_labels, logits[None], given.options.__getitem__),
        )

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
