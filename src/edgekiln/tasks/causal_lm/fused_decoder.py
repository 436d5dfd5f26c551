"""Runs a stock transformers decoder with a runtime's fused attention in place of its own."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from edgekiln.errors import KilnError
from edgekiln.graphs.cached_attention import cached_attention
from edgekiln.graphs.part import IDS, Part
from edgekiln.graphs.refusals import Unsupported
from edgekiln.tasks import stock
from edgekiln.tasks.causal_lm import rolling_cache
from edgekiln.tasks.stock import decoder as stock_decoder

_NAME, _ROTATE = "edgekiln_fused", "apply_rotary_pos_emb"
_FIX = "Remove `runtime` from the release, and edgekiln's own host runs it."


def part(model: Any, cache: Any, tables: Mapping[str, Tensor], slots: int) -> Part:
    """`cache` is one that the model has made, and `tables` are its positions."""
    is_plain = stock.is_stock(model) and model._supports_attention_backend and not rolling_cache.is_recurrent(cache)
    if not is_plain or getattr(model.config, "attention_chunk_size", None):
        raise KilnError(f"config.yaml: {type(model).__name__} has layers that a runtime's attention lacks. {_FIX}")
    # Learned positions are weights, so the graph looks them up itself.
    rotary = {name: table.detach() for name, table in tables.items() if name.startswith(("cos", "sin"))}
    is_fused = bool(rotary) and _rotates_halves(model, rotary, cache.layers[0].keys.shape[-1])
    given = {name: table[:, : table.shape[1] // 2].clone() for name, table in rotary.items()} if is_fused else rotary

    def forward(input_ids: Tensor, input_pos: Tensor) -> dict[str, Tensor]:
        positions, attention = (input_pos + torch.arange(input_ids.shape[1]))[None], _Attention(input_pos, slots)
        rows = given if is_fused else {name: functional.embedding(positions, table) for name, table in given.items()}
        with (
            attention.in_place_of(model, rotates=is_fused),
            stock_decoder.positions_given(model, rows) if rows else nullcontext(),
        ):
            logits = model(input_ids, position_ids=positions, use_cache=False, logits_to_keep=1).logits
        if not attention.layers:
            raise Unsupported("it does not call transformers' attention interface", _FIX)
        return {"logits": logits}

    inputs = {IDS: torch.zeros(1, 3, dtype=torch.long), "input_pos": torch.zeros(1, dtype=torch.long)}
    return Part(forward, inputs, axes={IDS: ("", "length")})


class _Attention:
    def __init__(self, start: Tensor, slots: int) -> None:
        self._start, self._slots, self.layers = start, slots, 0
        self._unrotated: tuple[Tensor, ...] = ()

    @contextmanager
    def in_place_of(self, model: Any, *, rotates: bool) -> Iterator[None]:
        transformers.AttentionInterface.register(_NAME, self._attend)
        with (
            stock.attention(model, _NAME),
            mock.patch.object(sys.modules[type(model).__module__], _ROTATE, self._defer) if rotates else nullcontext(),
        ):
            yield

    def _defer(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._unrotated = query, key, cos, sin
        return query, key

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        """They are [1, heads, n, size]."""
        *unrotated, cos, sin = self._unrotated or (query, key, None, None)
        if unrotated[0] is not query or unrotated[1] is not key:
            raise Unsupported("it changes queries or keys after rotating them", _FIX)
        if value.shape[-1] != key.shape[-1] or options.get("s_aux") is not None or mask is not None:
            raise Unsupported("its attention has sinks, a bias, or values of another size than its keys", _FIX)
        heads, size = query.shape[1], query.shape[3]
        padded = size + -size % 8  # onnxruntime's kernel takes no other size, and zeros change no product.
        wide = (functional.pad(x, (0, padded - size)) if padded > size else x for x in (query, key, value))
        flat = [x.transpose(1, 2).reshape(1, -1, x.shape[1] * padded) for x in wide]
        window = options.get("sliding_window") or 0
        settings = options.get("scaling") or size**-0.5, window if window < self._slots else 0, options.get("softcap")
        output = cached_attention(*flat, self._start, cos, sin, self.layers, padded, *settings[:2], settings[2] or 0.0)
        self.layers, self._unrotated = self.layers + 1, ()
        output = output.reshape(1, -1, heads, padded)
        return (output[..., :size] if padded > size else output), None


def _rotates_halves(model: Any, tables: Mapping[str, Tensor], size: int) -> bool:
    """Says whether the model pairs each channel of a head's first half with one of its second, as the fused kernel
    does.
    """
    if size % 16 or any(table.shape[1] != size for table in tables.values()):
        return False
    cos, sin = (next(tables[name] for name in tables if name.startswith(kind))[None, -2:] for kind in ("cos", "sin"))
    x = torch.randn(1, 1, 2, size, generator=torch.Generator().manual_seed(0))
    (first, second), c, s = x.chunk(2, -1), cos[..., : size // 2], sin[..., : size // 2]
    expected = torch.cat([first * c - second * s, second * c + first * s], -1)
    with suppress(AttributeError, TypeError, RuntimeError):  # It rotates by a function of another name or form.
        rotated = getattr(sys.modules[type(model).__module__], _ROTATE)(x, x, cos, sin)
        return all(torch.allclose(each, expected, atol=1e-5) for each in rotated)
    return False
