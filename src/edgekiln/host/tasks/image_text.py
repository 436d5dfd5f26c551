"""Runs the two towers of a model that embeds pictures and texts in one space, as CLIP and SigLIP do."""

import json
import os
import warnings
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host.base import Host
from edgekiln.host.files import HOST_FILE, TOKENIZER, AnyHostFile, ImageFile
from edgekiln.host.functions import Functions, TruncatedInput
from edgekiln.host.images import Picture, read_image
from edgekiln.host.pixels import IMAGE, picture_steps, pixels_of
from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import Arrays, Runner
from edgekiln.host.text.tokenizing import TOKEN_INPUTS, check_characters, open_tokenizer
from edgekiln.host.vectors import Input, Observed, tied_labels

TEMPLATE = "This is a photo of {}."  # As in transformers' pipeline.
EMBEDDING, READOUT = "embedding", "readout"  # The second is the first times the model's scale, and then its bias.
_REMEMBERED = 4096  # Texts, so that the same labels are embedded once.


class TextTowerFile(AnyHostFile):
    length: int  # Every text is padded to it, or cut.
    pad_id: int
    frames: list[list[tuple[int, int]]]  # As a text encoder's.
    splits_special_tokens: bool
    scoring: Literal["softmax", "sigmoid"]


def probabilities_of(logits: np.ndarray, scoring: str) -> np.ndarray:
    if scoring == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


class ImageTowerHost(Host):
    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        super().__init__(runner)
        self.functions, self.settings = Functions(runner), ImageFile.load(folder / HOST_FILE)

    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        return [*picture_steps(ImageFile.load(folder / HOST_FILE)), f"`{EMBEDDING}` is a unit vector."]

    def encode_image(self, image: Picture) -> np.ndarray:
        """Gives a unit vector, float32 [width]."""
        outputs = self.functions.call(1, {IMAGE: pixels_of(read_image(image), self.settings)})
        return outputs[EMBEDDING][0].astype(np.float32)

    def answer(self, path: str) -> dict[str, Any]:
        """Gives what `edgekiln run` prints."""
        return _printed(self.encode_image(path))


class ImageTextHost(Host):
    input_meanings = TOKEN_INPUTS

    def __init__(self, folder: Path, runner: Runner, *, encoder: ImageTowerHost, truncate: bool = False) -> None:
        super().__init__(runner)
        self.functions, self.settings = Functions(runner), TextTowerFile.load(folder / HOST_FILE)
        self.vision, content = encoder, (folder / TOKENIZER).read_text("utf-8")
        self.tokenizer = open_tokenizer(content, splits_special_tokens=self.settings.splits_special_tokens)
        self.tokenizer.enable_truncation(self.settings.length)
        self._readout = lru_cache(_REMEMBERED)(lambda text: self._run_text(text)[READOUT])

    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        given = TextTowerFile.load(folder / HOST_FILE)
        return [
            f"Tokenize with `{TOKENIZER}` and its special tokens. Cut a longer text's own tokens from the end until "
            f"there are {given.length} ids, and pad a shorter one with id {given.pad_id}.",
            f"`{EMBEDDING}` is a unit vector. Its dot product with a picture's says how well the two match.",
            f"To label a picture, put each label into `{json.dumps(TEMPLATE)}`. Its logit is `{READOUT}` times the "
            f"picture's embedding with a 1 appended, and the probabilities are the {given.scoring} of the logits.",
        ]

    @classmethod
    def client_calls(cls, folder: Path) -> dict[str, str]:
        return dict.fromkeys(("kotlin", "swift"), "classify(file, labels)")

    def encode_image(self, image: Picture) -> np.ndarray:
        """Gives a unit vector, float32 [width]."""
        return self.vision.encode_image(image)

    def encode_text(self, text: str) -> np.ndarray:
        """Gives a unit vector, float32 [width]. A text that is too long is cut, with a warning."""
        return self._run_text(text)[EMBEDDING]

    def classify(self, image: Picture, labels: Sequence[str], template: str = TEMPLATE) -> np.ndarray:
        """Gives a probability for each label, as transformers' zero-shot pipeline does."""
        return probabilities_of(self.logits(self.encode_image(image), labels, template), self.settings.scoring)

    def logits(self, embedding: np.ndarray, labels: Sequence[str], template: str = TEMPLATE) -> np.ndarray:
        """`embedding` is a picture's."""
        if isinstance(labels, str) or not len(labels) or "{}" not in template:
            raise KilnError("classify() takes a list of labels, and a template with {} in it.")
        readouts = np.stack([self._readout(template.replace("{}", label)) for label in labels])
        return readouts @ np.append(embedding, np.float32(1))

    def answer(self, given: str, labels: Sequence[str] | None = None) -> dict[str, Any]:
        """Gives what `edgekiln run` prints. The input is a picture if a file has that name, and else a text."""
        if not labels:
            is_file = os.path.isfile(given)  # noqa: PTH113  A Path would raise on a long text.
            return _printed(self.encode_image(given) if is_file else self.encode_text(given))
        shares = self.classify(given, labels)
        return {"labels": [{"label": labels[i], "score": float(shares[i])} for i in np.argsort(-shares, kind="stable")]}

    def observe(self, given: Input, folder: Path) -> Observed:
        if given.file is None:
            return Observed({EMBEDDING: self.encode_text(given.text)}, ids=self.tokenizer.encode(given.text).ids)
        embedding = self.encode_image(folder / given.file)
        pixels = {"pixels": pixels_of(read_image(folder / given.file), self.vision.settings)}
        if not given.options:
            return Observed({EMBEDDING: embedding}, prepared=pixels)
        logits = self.logits(embedding, given.options)
        return Observed(
            {"logits": logits, EMBEDDING: embedding},
            {"scores": probabilities_of(logits, self.settings.scoring)},
            pixels,
            answer=[given.options[int(logits.argmax())]],
            ties=partial(tied_labels, logits[None], given.options.__getitem__),
        )

    def _run_text(self, text: str) -> Arrays:
        check_characters(text)
        tokens, length = self.tokenizer.encode(text), self.settings.length
        if tokens.overflowing:
            warnings.warn(f"A text was cut to {length} tokens.", TruncatedInput, stacklevel=3)
        ids = np.array([[*tokens.ids, *[self.settings.pad_id] * length][:length]])
        outputs = self.functions.call(1, {"input_ids": ids, "attention_mask": np.arange(length)[None] < len(tokens)})
        return {name: values[0].astype(np.float32) for name, values in outputs.items()}


def _printed(embedding: np.ndarray) -> dict[str, Any]:
    return {"shape": list(embedding.shape), EMBEDDING: embedding.tolist()}
