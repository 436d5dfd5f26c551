"""Runs a saved folder with onnxruntime-genai."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when the library loads.

import numpy as np
import onnxruntime_genai as genai

from edgekiln.errors import KilnError, first_line
from edgekiln.host.runner import DYNAMIC, Arrays, Runner, kept_cache_signature, threads
from edgekiln.targets.onnx.genai.folder import CONFIG, SCORE_RULES
from edgekiln.targets.onnx.genai.tokenizer import GenaiTokenizer


class GenaiRunner(Runner):
    score_rules = SCORE_RULES

    def __init__(self, path: Path) -> None:
        try:
            config = genai.Config(str(path.parent))
            config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads()}}}}))
            self._model = genai.Model(config)
        except RuntimeError as error:
            raise KilnError(
                f"{path.parent}: onnxruntime-genai cannot load it ({first_line(error)}). Build it again."
            ) from error
        settings = json.loads(path.with_name(CONFIG).read_bytes())
        self.path, self.executed_by, self.loop = path, f"onnxruntime-genai {genai.__version__}", self
        sizes = settings["model"]["context_length"], settings["search"]["chunk_size"], settings["model"]["vocab_size"]
        self.functions, self._generator = {DYNAMIC: kept_cache_signature(*sizes)}, self._new_generator()

    def run(self, function: str, inputs: Arrays) -> Arrays:
        if (start := int(inputs["input_pos"][0])) != self._generator.token_count():
            self._generator.rewind_to(start)
        self._generator.append_tokens(inputs["input_ids"][0].astype(np.int32))
        return {"logits": np.array(self._generator.get_logits())}

    def needs(self) -> Mapping[str, Any]:
        """It promises nothing of a folder that a later version was tried with."""
        return {"oldest_runtime": f"onnxruntime-genai {genai.__version__.rpartition('.')[0]}"}

    def generate(self, text: str, prompt: Sequence[int], limit: int) -> list[int]:
        generator, written = self._new_generator(), list[int]()
        generator.append_tokens(np.array(prompt, np.int32))
        while len(written) < limit and not generator.is_done():
            generator.generate_next_token()
            written.append(int(generator.get_next_tokens()[0]))
        return written

    @cached_property
    def tokenizer(self) -> GenaiTokenizer:
        return GenaiTokenizer(self.path.parent)

    def _new_generator(self) -> Any:
        return genai.Generator(self._model, genai.GeneratorParams(self._model))
