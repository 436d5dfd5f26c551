"""Turns text into text with an encoder that runs once, and a decoder that takes one token a step."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host.functions import PADDING
from edgekiln.host.generation.writing import WritingHost
from edgekiln.host.runner import Arrays, Runner
from edgekiln.host.tasks.text_encoder import EncoderHost, HostFile, TokenInputs
from edgekiln.host.text.chat import Messages


def output_limit(source_tokens: int, ratio: float) -> int:
    return int(ratio * source_tokens) + 10


class MemoryHost(EncoderHost):
    """An encoder-decoder's encoder. It gives the keys and values that each decoder layer attends to."""

    @classmethod
    def client_calls(cls, folder: Path) -> dict[str, str]:
        return {}

    @staticmethod
    def _reading(settings: HostFile) -> list[str]:
        return ["Drop the outputs' positions for padding, and hand them to the decoder."]

    def memory(self, ids: Sequence[int], length: int | None = None, padding: Sequence[int] = ()) -> np.ndarray:
        """Gives the keys and values, [2, layers, heads, positions, size], without the padding.

        A model may put positions of its own in front.
        """
        length = self._length_for(len(ids), length, len(padding))
        outputs: Arrays = self._call([ids], length, padding)
        both = np.stack([outputs["cross_keys"], outputs["cross_values"]])
        return both[:, :, :, : both.shape[3] - length + len(ids)]

    def encode_ids(
        self,
        ids: Sequence[int],
        length: int | None = None,
        padding: Sequence[int] = (),
        token_inputs: TokenInputs | None = None,
    ) -> np.ndarray:
        """Gives the keys and values with a row for each position."""
        rows = np.moveaxis(self.memory(ids, length, padding), 3, 0)
        return rows.reshape(len(rows), -1).astype(np.float32)


class Seq2SeqHost(WritingHost):
    def __init__(self, folder: Path, runner: Runner, *, encoder: MemoryHost, truncate: bool = False) -> None:
        super().__init__(folder, runner, truncate=truncate)
        self.encoder = encoder

    def prompt(self, text: str | Messages) -> list[int]:
        if not isinstance(text, str):
            raise KilnError("An encoder-decoder takes no messages. Give a text.")
        return self.encoder.tokenize(self.settings.prefix + text).ids

    def logits(self, text: str | Messages) -> np.ndarray:
        raise KilnError("`logits` is for a causal model. Use `generate`.")

    def _begin(self, prompt: Sequence[int]) -> Sequence[int]:
        memory, kind = self.encoder.memory(prompt), self._decoder.inputs["cross_keys"]
        padded, count = np.zeros((2, *kind.shape), kind.dtype), memory.shape[3]
        padded[:, :, :, :count] = memory
        mask = np.where(np.arange(kind.shape[2]) < count, 0, PADDING)[None, None, None]
        self._decoder.begin(cross_keys=padded[0], cross_values=padded[1], cross_mask=mask)
        return self.settings.start_ids

    def _usual_limit(self, prompt: Sequence[int]) -> int:
        return output_limit(len(prompt), self.settings.length_ratio)
