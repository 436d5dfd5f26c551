"""Runs a stock transformers decoder on a cache and positions that are inputs of the graph."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache

from edgekiln.errors import KilnError
from edgekiln.graphs.modules import forwards_replaced

# The modules that turn positions into numbers, by their attribute's name, and what we call their outputs.
_POSITIONAL = {
    "rotary_emb": ("cos", "sin"),
    "wpe": ("position",),
    "embed_positions": ("position",),
    "relative_attention_bias": ("bias",),
}


class _Given(DynamicLayer):
    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.new = keys, values
        return torch.cat([self.keys, keys], -2), torch.cat([self.values, values], -2)


def given_cache(keys: Tensor, values: Tensor, beams: int = 1) -> Any:
    """The first axis has each layer's beams next to each other."""
    starts = range(0, len(keys), beams)
    return Cache(layers=[_Given(keys[start : start + beams], values[start : start + beams]) for start in starts])


def new_entries(cache: Any) -> tuple[Tensor, Tensor]:
    keys, values = zip(*(layer.new for layer in cache.layers), strict=True)
    return torch.cat(keys), torch.cat(values)


def entries(cache: Any) -> tuple[Tensor, Tensor]:
    """Gives the entries of a cache that the model made itself."""
    return torch.cat([layer.keys for layer in cache.layers]), torch.cat([layer.values for layer in cache.layers])


def cross_step(model: Any, x: Tensor, mask: Tensor, keys: Tensor, values: Tensor, **more: Tensor) -> tuple[Tensor, ...]:
    """Gives an encoder-decoder's logits and new entries. `more` has the positions, the memory and perhaps its mask."""
    own, cross = given_cache(keys, values, x.shape[0]), given_cache(more["cross_keys"], more["cross_values"])
    unread = torch.zeros(1, more["cross_keys"].shape[2], x.shape[-1])  # The cache has all that comes of it.
    with positions_given(model.get_decoder(), more):
        logits = model(
            encoder_outputs=(unread,),
            attention_mask=more.get("cross_mask"),
            decoder_inputs_embeds=x,
            decoder_attention_mask=mask,
            cache=EncoderDecoderCache(own, cross),
            use_cache=True,
        ).logits
    return logits, *new_entries(own)


def window_of(config: Any) -> int | None:
    """Says how far back the layers that attend least far can see."""
    sliding = getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
    others = (getattr(config, name, None) for name in ("window_size", "attention_chunk_size"))
    return min(filter(None, [sliding, *(size - 1 for size in others if isinstance(size, int))]), default=None)


def position_tables(
    decoder: Any, count: int, run: Callable[[Tensor], object], *, is_rolling: bool = False
) -> dict[str, Tensor]:
    """Gives what the positional modules give when `run` is called on `count` token ids."""
    config = decoder.config
    limits = [getattr(config, "max_position_embeddings", None), None if is_rolling else window_of(config), count]
    if count > (limit := min(each for each in limits if each and each > 0)):
        raise KilnError(f"config.yaml: the model attends over {limit} positions at most. Lower `cache_length` to that.")
    tables = _tables(decoder, count, run)
    if not tables and not is_rolling:
        raise KilnError(
            f"config.yaml: {config.model_type} has no rotary, learned or T5-style positions under a name that "
            "edgekiln knows. Subclass the task, and override `positions` and `step`."
        )
    if rotary := [name for name in tables if name.startswith("sin") and count > 2]:
        short = _tables(decoder, 2, run)

        def has_changed(longer: Mapping[str, Tensor]) -> bool:
            return not all(torch.allclose(longer[name][:2], short[name], atol=1e-6) for name in rotary)

        if has_changed(tables):
            limit = bisect_left(range(count), True, 2, key=lambda each: has_changed(_tables(decoder, each, run))) - 1
            raise KilnError(
                f"config.yaml: beyond {limit} tokens the model rotates all earlier ones otherwise, as LongRoPE does, "
                f"and a cache cannot follow that. Lower `cache_length` to {limit}."
            )
    return dict(sorted(tables.items())) if is_rolling else tables


def _tables(decoder: Any, count: int, run: Callable[[Tensor], object]) -> dict[str, Tensor]:
    tables = {}

    def note(names: tuple[str, ...], module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        for name, table in zip(
            _named(names, args, kwargs), output if isinstance(output, tuple) else [output], strict=True
        ):
            # A bias is [queries, keys, heads]. A step's own key comes behind the slots.
            own = table.diagonal().T[:, None] if name == "bias" else None
            tables[name] = table.reshape(count, -1) if own is None else torch.cat([table, own], 1)

    with _hooked(decoder, note):
        # Some models give the padding token no position.
        run(torch.full((1, count), int(getattr(decoder.config, "pad_token_id", None) == 0)))
    return tables


def positions_given(decoder: nn.Module, rows: Mapping[str, Tensor]) -> AbstractContextManager[None]:
    """The modules are not run, as they would be asked for positions beyond the cache."""

    def replaced(names: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
        given = [rows[name][0] if name == "bias" else rows[name] for name in _named(names, args, kwargs)]
        return tuple(given) if len(given) > 1 else given[0]

    return forwards_replaced({module: partial(replaced, names) for module, names in _positional(decoder)})


def _named(names: tuple[str, ...], args: Any, kwargs: Any) -> list[str]:
    """A module that is told the kind of layer has tables for each kind."""
    kinds = [given for given in (*args, *kwargs.values()) if isinstance(given, str)]
    return ["_".join([name, *kinds]) for name in names]


@contextmanager
def _hooked(decoder: nn.Module, hook: Callable[..., None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for module, names in _positional(decoder):
            hooks.enter_context(module.register_forward_hook(partial(hook, names), with_kwargs=True))
        yield


def _positional(decoder: nn.Module) -> Iterator[tuple[nn.Module, tuple[str, ...]]]:
    for path, module in decoder.named_modules():
        if names := _POSITIONAL.get(path.rpartition(".")[2]):
            yield module, names
