"""Runs a code predictor, whose heads, embedding tables and rotary tables lie outside its artifact."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host.base import Host
from edgekiln.host.files import EMBEDDINGS, HOST_FILE
from edgekiln.host.generation.decoding import STEP_INPUTS, Decoded, Decoder, Rules, decode, observed_steps
from edgekiln.host.generation.settings import DecoderFile
from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import Runner
from edgekiln.host.served import Served
from edgekiln.host.text.tokenizing import TOKEN_INPUTS
from edgekiln.host.vectors import Input, Observed

HEADS = "heads.npy"


class CodeHost(Host):
    input_meanings = TOKEN_INPUTS | STEP_INPUTS

    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False, server: Path | None = None) -> None:
        """With `server`, the C++ runner's binary, the codes come from that."""
        super().__init__(runner)
        self._heads, self._tables = (np.load(folder / name, mmap_mode="r") for name in (HEADS, EMBEDDINGS))
        self._decoder = Decoder(folder, runner, DecoderFile.load(folder / HOST_FILE).positions)
        self.width = self._tables.shape[-1]
        self._served = server and Served(server, runner.path, folder, len(self._heads), runner.server_options)
        if self._served:
            self.executed_by = f"edgekiln-runner on {runner.executed_by}"

    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        return [
            "Start each frame with an empty cache. The first two rows of `x` are the talker's hidden state and the "
            "first code's embedding.",
            f"Code i is the index of the largest value of `{HEADS}`[i] times `hidden`. The next row of `x` is "
            f"`{EMBEDDINGS}`[i, code].",
        ]

    def predict(self, hidden: np.ndarray, first_code_embedding: np.ndarray) -> np.ndarray:
        """Gives one frame's other codes, as int32."""
        pair = [np.asarray(each, np.float32).ravel() for each in (hidden, first_code_embedding)]
        if any(each.size != self.width or not np.isfinite(each).all() for each in pair):
            raise KilnError(f"The inputs must be two vectors of {self.width} finite numbers. Check the talker's width.")
        return np.array(self.decode(np.stack(pair), len(self._heads)).tokens, np.int32)

    def decode(self, frame: np.ndarray, limit: int, forced: Sequence[int] | None = None) -> Decoded:
        """`frame` is [2, width]."""
        if self._served and forced is None:
            codes, milliseconds = self._served.predict(frame)
            return Decoded(codes, step_seconds=[milliseconds / 1000 / len(codes)] * len(codes))
        self._decoder.begin()

        def advance(codes: Sequence[int]) -> np.ndarray:
            rows = self._tables[len(codes) - 1, codes[-1]][None] if codes else frame
            return self._heads[len(codes)] @ self._decoder.feed(rows)

        return decode(advance, limit, Rules(), forced=forced)

    def observe(self, given: Input, folder: Path) -> Observed:
        return observed_steps(self.decode(np.load(folder / str(given.file)), len(self._heads)), len(self._heads))

    def text_of(self, codes: Sequence[int]) -> str:
        return " ".join(map(str, codes))

    def answer(self, path: str) -> dict[str, Any]:
        """Gives what `edgekiln run` prints, for a .npy file of [2, width]."""
        try:
            hidden, embedding = np.load(path)
        except (ValueError, EOFError, TypeError) as error:
            raise KilnError(
                f"{path}: this release takes a .npy file of [2, {self.width}], and that is none. Save one."
            ) from error
        return {"codes": self.predict(hidden, embedding).tolist()}
