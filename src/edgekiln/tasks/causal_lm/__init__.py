"""Implements task `causal-lm`, which continues a text. Prefill and the step are one function at several lengths."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from edgekiln.errors import KilnError
from edgekiln.graphs.part import IDS, Part
from edgekiln.host.files import CHAT_TEMPLATE
from edgekiln.host.generation.decoding import Advance
from edgekiln.tasks import stock
from edgekiln.tasks.causal_lm import fused_decoder, rolling_cache
from edgekiln.tasks.generation.generative import Case
from edgekiln.tasks.generation.language_model import STAND_IN, LanguageModel
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.stock import decoder as stock_decoder
from edgekiln.weights.layout import Layout
from edgekiln.weights.quantized.bands import banded

_STEPS = 128  # In a row, in an edge trial. Each gives a row of logits.
_STEPS_IN_INT4 = 24  # After a prompt. Where activations are rounded too, the KL of a few tokens is mostly chance.


class CausalLM(LanguageModel):
    prefills = True
    _rolls: bool | None = None

    def build(self) -> nn.Module:
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self.config), None)
        if kind is None or self.config.is_encoder_decoder:
            raise KilnError(
                f"config.yaml: {self.config.model_type} is no causal model in transformers. Check `source`."
            )
        return stock.build(kind, self.config)

    def layout(self) -> Layout:
        model = self.build()
        is_stock = isinstance(model, transformers.PreTrainedModel)
        return stock.layout(model, transformers.MODEL_MAPPING[type(self.config)]) if is_stock else super().layout()

    def logits(self, model: nn.Module, prompt: Sequence[int], tokens: Sequence[int]) -> Tensor:
        return model(torch.tensor([[*prompt, *tokens]]), use_cache=False, logits_to_keep=len(tokens) + 1).logits[0]

    def advance(self, model: nn.Module, prompt: Sequence[int]) -> Advance:
        cache = transformers.DynamicCache(config=self.config)

        def advance(tokens: Sequence[int]) -> np.ndarray:
            return model(torch.tensor([tokens[-1:] or prompt]), cache=cache, logits_to_keep=1).logits[0, -1].numpy()

        return advance

    def history(self, prompt: Sequence[int]) -> Sequence[int]:
        return prompt

    def positions(self, model: nn.Module, count: int) -> dict[str, Tensor]:
        if not self._is_rolling(model):
            return self._tables(model, count, is_rolling=False)
        # A model without such a module looks positions up itself, or needs none.
        takes_ids = "position_ids" in inspect.signature(model.forward).parameters
        ids = {"position_ids": torch.arange(count, dtype=torch.int32)} if takes_ids else {}
        return self._tables(model, count, is_rolling=True) or ids

    def decoder_inputs(self, model: nn.Module, length: int) -> dict[str, Tensor]:
        x, last = torch.zeros(1, length, self.target_embeddings(model).shape[1]), torch.zeros(1, 1, length)
        if self._is_rolling(model):
            return {"x": x, "last": last} | rolling_cache.empty_inputs(_own_cache(model), self.sizes.cache)
        keys, _ = stock_decoder.entries(_own_cache(model))
        layers, heads, _, size = keys.shape
        return {"x": x, "keys": torch.zeros(layers, heads, self.sizes.cache, size), "last": last}

    def part(self, model: Any, name: str, length: int) -> Part:
        part = self._part_on_rows(banded(model) if self.sizes.in_bands else model, name, length)
        if not self.sizes.looks_up:
            return part
        (_, x), *others = part.inputs.items()

        def forward(input_ids: Tensor, **given: Tensor) -> Any:
            return part.forward(x=model.get_input_embeddings()(input_ids), **given)

        inputs = {IDS: torch.zeros(x.shape[:2], dtype=torch.int32), **dict(others)}
        axes = {IDS if key == "x" else key: value for key, value in part.axes.items()}
        return replace(part, forward=forward, inputs=inputs, axes=axes)

    def fused_part(self, model: nn.Module) -> Part:
        stock.use_static_experts(banded(model) if self.sizes.in_bands else model)
        tables = self._tables(model, self.sizes.cache, is_rolling=True)
        return fused_decoder.part(model, _own_cache(model), tables, self.sizes.cache)

    def _part_on_rows(self, model: Any, name: str, length: int) -> Part:
        stock.use_static_experts(model)
        if not self._is_rolling(model):
            return super().part(model, name, length)
        slots, like = self.sizes.cache, _own_cache(model)
        with torch.no_grad():
            tables = {key: x.new_zeros(1, length, *x.shape[1:]) for key, x in self.positions(model, slots).items()}
            inputs = self.decoder_inputs(model, length) | tables
        if any(name.startswith("keys") for name in inputs):
            inputs["filled"] = torch.zeros(1, slots)

        def forward(x: Tensor, last: Tensor, filled: Tensor | None = None, **given: Tensor) -> dict[str, Tensor]:
            cache = rolling_cache.GivenCache(like, given, slots)
            told = {"position_ids": given["position_ids"].long()} if "position_ids" in given else {}
            if filled is not None:
                told["attention_mask"] = torch.cat([filled, torch.ones(1, x.shape[1])], 1)
            with stock_decoder.positions_given(model, given), _head_on(model, last):
                return {
                    self.output: model(inputs_embeds=x, cache=cache, use_cache=True, **told).logits
                } | cache.outputs()

        axes = {} if length == 1 else dict.fromkeys(["x", *tables], ("", "length"))
        return Part(forward, inputs, axes=axes, mask="filled" if "filled" in inputs else None)

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        if self._is_recurrent:  # Its loop over the tokens has no dynamic length.
            return self.part(model, name, 1)
        part = super().dynamic_part(model, name)
        return replace(part, axes={**part.axes, "last": ("", "", "length")})

    def step(self, model: Any, x: Tensor, mask: Tensor, keys: Tensor, values: Tensor, **more: Tensor) -> Any:
        """`last` is 1 at the last real token. The head runs on that row alone."""
        cache = stock_decoder.given_cache(keys, values)
        with stock_decoder.positions_given(model, more), _head_on(model, more["last"]):
            logits = model(inputs_embeds=x, attention_mask=mask, cache=cache, use_cache=True).logits
        return logits, *stock_decoder.new_entries(cache)

    def case(self, sample: Sample, lengths: Sequence[int]) -> Case:
        prompt = self.prompt(sample.text)
        if not 0 < len(prompt) <= self.sizes.cache:
            raise KilnError(
                f"{sample.place}: has {len(prompt)} tokens, but the cache holds {self.sizes.cache}. "
                "Shorten the text, or raise `cache_length`."
            )
        limit = min(self.generation.max_new_tokens, self.sizes.cache - len(prompt) + 1)
        return Case(sample.name, self._function(len(prompt), lengths), prompt, limit, sample=sample)

    def edges(self, cases: Sequence[Case], lengths: Sequence[int]) -> Iterator[Case]:
        """Makes up trials: each bucket just above the one below and full, a prompt in two pieces, and single steps to
        the last slot.
        """
        ids, slots = [token for case in cases for token in case.prompt], self.sizes.cache
        counts = {count for below, length in zip([0, *lengths], lengths, strict=False) for count in (below + 1, length)}
        steps = _STEPS_IN_INT4 if self.sizes.in_bands else 3
        for count in sorted(count for count in {*counts, lengths[-1] + 2} if count <= slots):
            row = self.filler(ids, min(count + steps, slots + 1))
            yield Case(
                f"{count} tokens",
                self._function(count, lengths),
                row[:count],
                tokens=row[count:],
                golden=count in lengths,
            )
        row = self.filler(ids, slots + 1)
        if slots > _STEPS:
            yield Case("single steps", "L1", row[:1], tokens=row[1 : _STEPS // 2])
        read = 1 if slots <= _STEPS else slots - _STEPS // 2
        yield Case("a full cache", "L1", row[:read], tokens=row[read:])

    def write_decoder_files(self, folder: Path, model: nn.Module, dtype: str, positions: list[str]) -> None:
        prefix, suffix = self.frame
        framing: dict[str, Any] = {"prefix": prefix, "suffix": suffix, "add_special_tokens": not self.generation.chat}
        if self.generation.chat and self.in_chat(f"{STAND_IN} ") == self.in_chat(STAND_IN):
            framing["strip"] = True
        if self.tokenizer.chat_template:
            (folder / CHAT_TEMPLATE).write_text(self.tokenizer.get_chat_template(), encoding="utf-8")
            framing["special_tokens"] = self._special_tokens
        if self.generation.chat and "strftime_now" in self.tokenizer.get_chat_template():
            framing |= {"prefix": self.generation.prefix, "suffix": "", "is_dated": True}
        if self._is_rolling(model):
            framing |= {"rolling_slots": self.sizes.cache, "resumes": rolling_cache.resumes(model)}
        self.write_text_files(folder, model, dtype, host="causal-lm", positions=positions, **framing)

    def _tables(self, model: nn.Module, count: int, *, is_rolling: bool) -> dict[str, Tensor]:
        run = partial(model, use_cache=False, logits_to_keep=1)
        return stock_decoder.position_tables(model, count, run, is_rolling=is_rolling)

    def _is_rolling(self, model: nn.Module) -> bool:
        """Says whether one tensor of keys, with position t in slot t and one mask for all layers, would not do."""
        if self._rolls is None:
            is_stock = all(getattr(type(self), name) is getattr(CausalLM, name) for name in ("step", "positions"))
            self._rolls = is_stock and stock.is_stock(model) and not self._is_uniform(model)
        return self._rolls

    @torch.no_grad()
    def _is_uniform(self, model: nn.Module) -> bool:
        cache, window = _own_cache(model), stock_decoder.window_of(self.config)
        if self._is_recurrent or (window and window < self.sizes.cache) or getattr(self.config, "alibi", False):
            return False
        shapes = {x.shape for x in rolling_cache.empty_inputs(cache, 1).values()}
        return len(shapes) == 1 and self._tables(model, 2, is_rolling=True).keys() in ({"cos", "sin"}, {"position"})

    @cached_property
    def _is_recurrent(self) -> bool:
        return type(self).step is CausalLM.step and rolling_cache.is_recurrent(
            transformers.DynamicCache(config=self.config)
        )

    def _function(self, count: int, lengths: Sequence[int]) -> str:
        """Padding would go into a recurrent state, so such a model gets only full buckets."""
        if self._is_recurrent:
            return f"L{max((length for length in lengths if length <= count), default=lengths[0])}"
        return f"L{next((length for length in lengths if length >= count), lengths[-1])}"


@torch.no_grad()
def _own_cache(model: nn.Module) -> Any:
    cache = getattr(model(torch.zeros(1, 1, dtype=torch.long), use_cache=True), "cache", None)
    if not hasattr(cache, "layers"):
        raise KilnError(
            f"config.yaml: {type(model).__name__} keeps its state in no cache of transformers'. "
            "Subclass the task, and override `decoder_inputs`, `positions` and `step`."
        )
    return cache


def _head_on(model: Any, last: Tensor) -> Any:
    return model.get_output_embeddings().register_forward_pre_hook(lambda _, given: last @ given[0])
