"""All that edgekiln needs to know about model.py."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from model import END, START, Translator
from tokenizers import Tokenizer, decoders, models
from torch import Tensor, nn

from edgekiln.config.generation import Ban
from edgekiln.tasks.seq2seq import Seq2Seq


def stacked(pairs: Sequence[Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
    keys, values = zip(*pairs, strict=True)
    return torch.cat(keys), torch.cat(values)


def by_layer(keys: Tensor, values: Tensor) -> list[tuple[Tensor, Tensor]]:
    return list(zip(keys.split(1), values.split(1), strict=True))


class Kanji(Seq2Seq):
    def build(self) -> nn.Module:
        return Translator(self.config)

    def logits(self, model: Translator, prompt: Sequence[int], tokens: Sequence[int]) -> Tensor:
        ids = torch.tensor([prompt])
        return model(ids, torch.ones_like(ids), torch.tensor([[START, *tokens]]))[0]

    def embeddings(self, model: Translator) -> nn.Embedding:
        return model.encoder.get_input_embeddings()

    def memory(self, model: Translator, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        return stacked(model.encode(input_ids, attention_mask))

    def target_embeddings(self, model: Translator) -> Tensor:
        return model.tokens

    def positions(self, model: Translator, count: int) -> dict[str, Tensor]:
        return {"position": model.positions[:count]}

    def step(self, model: Translator, x: Tensor, mask: Tensor, keys: Tensor, values: Tensor, **more: Tensor) -> Any:
        memories = by_layer(more["cross_keys"], more["cross_values"])
        logits, new = model.decode(x, more["position"], mask, memories, more["cross_mask"], by_layer(keys, values))
        return logits, *stacked(new)

    @cached_property
    def target_tokenizer(self) -> Tokenizer:
        ids = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<s>": START, "</s>": END}
        tokenizer = Tokenizer(models.BPE(ids, [], byte_fallback=True))
        tokenizer.decoder = decoders.ByteFallback()
        return tokenizer

    def start_ids(self) -> list[int]:
        return [START]

    def end_ids(self) -> list[int]:
        return [END]

    def bans(self) -> list[Ban]:
        """In UTF-8, a character that starts with 0xE0 to 0xEF has two continuation bytes."""
        leads, continuations = list(range(0xE0, 0xF0)), list(range(0x80, 0xC0))
        others = [token for token in range(END + 1) if token not in continuations]
        return [
            Ban(forbid=[START]),
            Ban(after=[leads], forbid=others),
            Ban(after=[leads, continuations], forbid=others),
        ]
