"""Masked top-1 agreement: whether ModernBERT's own head predicts the same token from an artifact's hidden states."""

import random
import sys
from pathlib import Path
from typing import Any

import torch
from harness import DEFAULT, ROOT
from transformers import AutoModelForMaskedLM, AutoTokenizer

import edgekiln.host

SHARE, ROUNDS = 0.15, 3


class MaskedTexts:
    """The evaluation texts, each with a seeded 15% of its tokens masked, three times over."""

    @torch.inference_mode()
    def __init__(self) -> None:
        origin = {"pretrained_model_name_or_path": DEFAULT.source, "revision": DEFAULT.revision}
        self._model = AutoModelForMaskedLM.from_pretrained(**origin, use_kernels=False)
        tokenizer, draw, self._rows = AutoTokenizer.from_pretrained(**origin), random.Random(0), []
        for text in (ROOT / DEFAULT.evaluation).read_text(encoding="utf-8").splitlines() * ROUNDS:
            ids = tokenizer(text)["input_ids"]
            places = draw.sample(range(1, len(ids) - 1), max(round(SHARE * (len(ids) - 2)), 1))
            masked = [tokenizer.mask_token_id if place in places else token for place, token in enumerate(ids)]
            self._rows.append((masked, places, self._best(self._model.model(torch.tensor([masked]))[0][0, places])))
        self.count = sum(len(places) for _, places, _ in self._rows)

    @torch.inference_mode()
    def agreement(self, host: Any) -> float:
        equal = (self._best(torch.from_numpy(host.encode_ids(ids)[at])) == best for ids, at, best in self._rows)
        return sum(int(each.sum()) for each in equal) / self.count

    def _best(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._model.decoder(self._model.head(hidden)).argmax(-1)


if __name__ == "__main__":
    texts = MaskedTexts()
    for release in map(Path, sys.argv[1:]):
        print(f"{release.name}: {texts.agreement(edgekiln.host.load(release)):.4f} of {texts.count} masked tokens")
