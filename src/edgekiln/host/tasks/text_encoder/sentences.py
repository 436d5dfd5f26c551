"""Runs a sentence embedder as sentence-transformers does, with its prompts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgekiln.errors import KilnError, nearest
from edgekiln.host.files import HOST_FILE
from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import Runner
from edgekiln.host.tasks.text_encoder import POOLED, TYPES, EncoderHost, HostFile, TokenInputs
from edgekiln.host.text.steps import most_tokens, token_steps
from edgekiln.host.vectors import Input, Observed


class SentenceFile(HostFile):
    prompts: dict[str, str]
    default_prompt_name: str | None
    special_ids: list[int]  # One of these at a prompt's end is no part of it.


class SentenceHost(EncoderHost):
    settings: SentenceFile

    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        super().__init__(folder, runner, truncate=truncate)
        self.settings = SentenceFile.load(folder / HOST_FILE)
        self.truncate |= self.limit == self.settings.max_tokens

    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        settings = SentenceFile.load(folder / HOST_FILE)
        prompts = ", ".join(f"{name}: `{json.dumps(text)}`" for name, text in settings.prompts.items() if text)
        usual = settings.default_prompt_name or "none"
        first = [f"Put a prompt in front of the text ({prompts}). The default is {usual}."] if prompts else []
        cuts = graph.truncate or most_tokens(settings, graph) == settings.max_tokens
        return [*first, *token_steps(settings, graph, cuts=cuts), "The output is the embedding. It needs nothing more."]

    def encode(
        self, text: str, pair: str | None = None, *, prompt_name: str | None = None, prompt: str | None = None
    ) -> np.ndarray:
        """Gives the embedding, float32 [width].

        The prompt is one of the model's by name, or any text, or else the model's default.
        """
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
        token_inputs: list[TokenInputs] = [{TYPES: row.type_ids, POOLED: skipped} for row in rows]
        return self.encode_rows([row.ids for row in rows], token_inputs)

    def encode_query(self, text: str) -> np.ndarray:
        return self._behind_first(text, ["query"])

    def encode_document(self, text: str) -> np.ndarray:
        return self._behind_first(text, ["document", "passage", "corpus"])

    def answer(self, text: str, prompt_name: str | None = None) -> Any:
        """Gives what `edgekiln run` prints."""
        embedding = self.encode(text, prompt_name=prompt_name)
        return {"shape": list(embedding.shape), "embedding": embedding.tolist()}

    def observe(self, given: Input, folder: Path) -> Observed:
        tokens = self.tokenize(self._named(given.prompt_name or self.settings.default_prompt_name) + given.text)
        embedding = self.encode(given.text, prompt_name=given.prompt_name)
        return Observed({"output": embedding}, ids=tokens.ids, type_ids=self._types(tokens))

    def _behind_first(self, text: str, names: Sequence[str]) -> np.ndarray:
        return self.encode(text, prompt_name=next((name for name in names if name in self.settings.prompts), None))

    def _named(self, name: str | None) -> str:
        if name and name not in self.settings.prompts:
            raise KilnError(f"The model has no prompt '{name}'. {nearest(name, self.settings.prompts)}")
        return self.settings.prompts[name] if name else ""
