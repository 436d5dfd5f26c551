"""Makes more calibration text for a causal model, by letting it go on from the samples."""

import random
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import cycle

import torch
import transformers
from torch import nn

from edgekiln.progress import progress
from edgekiln.tasks import stock
from edgekiln.tasks.generation.language_model import LanguageModel
from edgekiln.tasks.samples import Sample

_SHORTEST, _LONGEST = 96, 256  # Far from its opening, a small model drifts to text that is unlike the samples.
_CACHE_BYTES, _BATCH = 6e8, 128
_TOP_K = 200


@torch.no_grad()
def continued(task: LanguageModel, model: nn.Module, samples: Sequence[Sample], tokens: int) -> list[list[int]]:
    """Texts of about `tokens` in all. They are drawn with a fixed seed, and no end token stops them."""
    openings = task.openings(samples)
    random.Random(0).shuffle(openings)
    length = min(max(tokens // len(openings), _SHORTEST), _LONGEST, task.sizes.cache)
    texts, given = list[list[int]](), cycle(openings)
    while tokens > 0:
        texts.append(next(given)[: min(task.sizes.cache, 2 * _LONGEST)])
        tokens -= max(len(texts[-1]), length)
    if not stock.is_stock(model):  # How it takes a batch with a cache is not known.
        return texts[: len(openings)]
    # The eager attention copies the cache at every token, which is a third of the time.
    with stock.attention(model, "sdpa") if model._supports_sdpa else nullcontext():
        _lengthen(task, model, [text for text in texts if len(text) < length], length)
    return texts


def _lengthen(task: LanguageModel, model: nn.Module, short: Sequence[list[int]], length: int) -> None:
    generator = torch.Generator().manual_seed(0)
    batches = -(-len(short) // _batch_size(model, length))
    rounds = [(short[index::batches], place) for index in range(batches) for place in range(length - 1)]
    for batch, place in progress(rounds, "Continuing the calibration samples"):
        if not place:
            cache = transformers.DynamicCache(config=task.config)
        logits = model(torch.tensor([text[place : place + 1] for text in batch]), cache=cache, use_cache=True).logits
        scores, ids = logits[:, -1].nan_to_num().topk(min(_TOP_K, logits.shape[-1]))
        drawn = ids.gather(1, torch.multinomial(scores.softmax(1), 1, generator=generator))
        for text, token in zip(batch, drawn.tolist(), strict=True):
            text += token * (len(text) == place + 1)


def _batch_size(model: nn.Module, length: int) -> int:
    layers = model(torch.zeros(1, 1, dtype=torch.long), use_cache=True).cache.layers
    per_token = sum(2 * layer.keys.nbytes for layer in layers if getattr(layer, "keys", None) is not None)
    return int(min(max(_CACHE_BYTES // (per_token * length + 1), 1), _BATCH))
