"""Runs a saved program with ExecuTorch's LLM runner. That gives only text, so logits come from the same program."""

import json
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  It registers the kernels.
from tokenizers import Tokenizer

from edgekiln.host.files import TOKENIZER
from edgekiln.targets.executorch.llm_runner.tokenizer import LlmTokenizer
from edgekiln.targets.executorch.run import ProgramRunner


class LlmRunner(ProgramRunner):
    score_rules = frozenset[str]()

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.executed_by, self.loop = f"the LLM runner of {self.executed_by}", self
        self._ids = Tokenizer.from_file(str(path.with_name(TOKENIZER))).get_vocab()

    @cached_property
    def tokenizer(self) -> LlmTokenizer:
        return LlmTokenizer(self.path.parent)

    def generate(self, text: str, prompt: Sequence[int], limit: int) -> list[int]:
        from executorch.extension.llm.runner import GenerationConfig  # Only parity needs it, and it is slow to import.

        pieces: list[str] = []
        self._runner.reset()
        self._runner.generate(text, GenerationConfig(echo=False, max_new_tokens=limit, temperature=0), pieces.append)
        return [self._ids[piece] for piece in pieces]

    @cached_property
    def _runner(self) -> Any:
        """Its binding fails on a part of a character, so it gives each token's name here, and `tokenizer` the text."""
        from executorch.extension.llm.runner import TextLLMRunner

        settings = json.loads(self.path.with_name(TOKENIZER).read_bytes()) | {"decoder": None}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, TOKENIZER).write_text(json.dumps(settings))
            return TextLLMRunner(str(self.path), str(Path(folder, TOKENIZER)))
