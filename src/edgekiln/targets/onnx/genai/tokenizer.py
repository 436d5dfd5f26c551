"""Tokenizes and decodes with onnxruntime-genai, on the files that ship."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when the library loads.

import onnxruntime_genai as genai

from edgekiln.errors import KilnError, first_line
from edgekiln.host.files import CHAT_TEMPLATE, TOKENIZER
from edgekiln.targets.onnx.genai.folder import CONFIG


class GenaiTokenizer:
    def __init__(self, folder: Path) -> None:
        """It needs no model, so that it can be tried before one is built."""
        with tempfile.TemporaryDirectory() as scratch:
            for name in (TOKENIZER, "tokenizer_config.json", CHAT_TEMPLATE):
                if (folder / name).exists():  # A base model has no chat template.
                    shutil.copyfile(folder / name, Path(scratch, name))
            Path(scratch, CONFIG).write_text(json.dumps({"model": {"type": "decoder", "context_length": 1}}))
            try:
                self._tokenizer = genai.Tokenizer(scratch)
            except RuntimeError as error:
                raise KilnError(f"the runtime cannot load the tokenizer ({first_line(error)})") from error

    def prompt(self, text: str, messages: Sequence[Mapping[str, str]] | None) -> list[int]:
        text = self._tokenizer.apply_chat_template(json.dumps(messages, ensure_ascii=False)) if messages else text
        return self._tokenizer.encode(text).tolist()

    def text_of(self, tokens: Sequence[int]) -> str:
        return "".join(map(self._tokenizer.create_stream().decode, tokens))
