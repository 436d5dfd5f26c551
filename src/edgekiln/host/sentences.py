"""Embeds a text as sentence-transformers does: behind a prompt, and cut to the model's own limit."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgekiln.errors import KilnError, nearest
from edgekiln.host.encoder import EncoderHost, Marks
from edgekiln.host.files import HOST_FILE, POOLED, TYPES, SentenceFile
from edgekiln.host.runner import Runner


class SentenceHost(EncoderHost):
    settings: SentenceFile

    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        super().__init__(folder, runner, truncate=truncate)
        self.settings = SentenceFile.load(folder / HOST_FILE)
        self.truncate |= self._limit == self.settings.max_tokens

    def encode(
        self, text: str, pair: str | None = None, *, prompt_name: str | None = None, prompt: str | None = None
    ) -> np.ndarray:
        """Float32 [width]. The prompt is one of the model's by name, or any text, or else the model's default."""
        if pair:
            raise KilnError(
                "A sentence embedding is of one text. Name a prompt with prompt_name=, and embed each alone."
            )
        return self.encode_batch([text], prompt_name=prompt_name, prompt=prompt)[0]

    def encode_batch(  # type: ignore[override]
        self, texts: Sequence[str], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> list[np.ndarray]:
        prompt = self._named(prompt_name or self.settings.default_prompt_name) if prompt is None else prompt
        rows = [self.tokenize(prompt + text) for text in texts]
        alone = self.tokenizer.encode(prompt).ids if prompt else []
        skipped = [0] * (len(alone) - any(token in self.settings.special_ids for token in alone[-1:]))
        marks: list[Marks] = [{TYPES: row.type_ids, POOLED: skipped} for row in rows]
        return self.encode_rows([row.ids for row in rows], marks)

    def encode_query(self, text: str) -> np.ndarray:
        return self._behind_first(text, ["query"])

    def encode_document(self, text: str) -> np.ndarray:
        return self._behind_first(text, ["document", "passage", "corpus"])

    def answer(self, text: str, prompt_name: str | None = None) -> Any:
        """What `edgekiln run` prints."""
        embedding = self.encode(text, prompt_name=prompt_name)
        return {"shape": list(embedding.shape), "embedding": embedding.tolist()}

    def _behind_first(self, text: str, names: Sequence[str]) -> np.ndarray:
        return self.encode(text, prompt_name=next((name for name in names if name in self.settings.prompts), None))

    def _named(self, name: str | None) -> str:
        if name and name not in self.settings.prompts:
            raise KilnError(f"The model has no prompt '{name}'. {nearest(name, self.settings.prompts)}")
        return self.settings.prompts[name] if name else ""
