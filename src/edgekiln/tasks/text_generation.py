"""What the two tasks that write text share: tokenizers, rules, tables and chrF."""

import json
from collections.abc import Sequence
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import sacrebleu
from tokenizers import Tokenizer
from torch import Tensor, nn

from edgekiln.config.generation import Ban
from edgekiln.errors import KilnError
from edgekiln.host.decoding import Rules
from edgekiln.host.files import EMBEDDINGS, HOST_FILE, TOKENIZER, DecoderFile
from edgekiln.tasks import stock
from edgekiln.tasks.answers import Texts
from edgekiln.tasks.generative import Generative
from edgekiln.weights.precision import narrowed


class TextGeneration(Generative):
    @cached_property
    def config(self) -> Any:
        return stock.read_config(self.source, self.checkpoint_config)

    @cached_property
    def tokenizer(self) -> Any:
        return stock.read_tokenizer(self.source)

    @cached_property
    def target_tokenizer(self) -> Tokenizer:
        """The output's vocabulary."""
        backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        return backend

    def end_ids(self) -> list[int]:
        file = self.source / "generation_config.json"
        given = (json.loads(file.read_bytes()) if file.exists() else {}).get("eos_token_id")
        ids = getattr(self.config, "eos_token_id", None) if given is None else given
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

    def bans(self) -> list[Ban]:
        return self.generation.bans

    def target_embeddings(self, model: Any) -> Tensor:
        """The rows that the host looks up and gives as `x`."""
        decoder = model.get_decoder() if self.config.is_encoder_decoder else model
        table = decoder.get_input_embeddings()
        return table.weight * getattr(table, "embed_scale", 1)

    def rules(self) -> Rules:
        size = self.target_tokenizer.get_vocab_size()
        if unknown := [token for ban in self.bans() for token in ban.forbid if token >= size]:
            raise KilnError(f"config.yaml: a ban names id {unknown[0]}, but the vocabulary has {size}. Remove it.")
        return Rules(self.end_ids(), self.bans())

    def text_of(self, tokens: Sequence[int]) -> str:
        ends = self.end_ids()
        return self.target_tokenizer.decode([token for token in tokens if token not in ends])

    def text_metrics(self, texts: Sequence[Texts]) -> dict[str, float]:
        metrics: dict[str, float] = {"empty_outputs": sum(not each.artifact.strip() for each in texts)}
        if given := [each for each in texts if each.truth]:
            truths = [[str(each.truth) for each in given]]
            ours = sacrebleu.corpus_chrf([each.artifact for each in given], truths).score
            models = sacrebleu.corpus_chrf([each.model for each in given], truths).score
            metrics |= {"chrf": ours, "model_chrf": models, "chrf_drop": models - ours}
        return metrics

    def filler(self, ids: Sequence[int], count: int) -> list[int]:
        return list(islice(cycle(ids), count))

    def write_text_files(self, folder: Path, model: nn.Module, dtype: str, **settings: Any) -> None:
        rules, table = self.rules(), self.target_embeddings(model).detach().numpy()
        (folder / TOKENIZER).write_text(self.target_tokenizer.to_str(), encoding="utf-8")
        np.save(folder / EMBEDDINGS, narrowed(table, dtype, lambda: "The decoder's embedding table"))
        DecoderFile(end_ids=list(rules.end_ids), bans=list(rules.bans), **settings).save(folder / HOST_FILE)
