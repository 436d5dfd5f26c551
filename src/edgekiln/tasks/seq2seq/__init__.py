"""Implements task `seq2seq`: an encoder that runs once, and a decoder that takes one token a step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from edgekiln.errors import KilnError
from edgekiln.graphs.part import Part
from edgekiln.host.generation.decoding import Advance
from edgekiln.host.tasks.seq2seq import output_limit
from edgekiln.host.vectors import Input
from edgekiln.limits import MAX_CHARACTERS, USUAL_LENGTH
from edgekiln.tasks import stock
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.generation.config import saved_beams
from edgekiln.tasks.generation.generative import Case
from edgekiln.tasks.generation.text import TextGeneration
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.stock import decoder as stock_decoder
from edgekiln.tasks.task import Task, Trial
from edgekiln.tasks.text_encoder import TextEncoder
from edgekiln.tasks.vector_texts import limit_texts
from edgekiln.weights.layout import Layout


class Seq2Seq(TextGeneration):
    """Takes stock models as it stands. docs/generation.md lists what to override for a model of your own."""

    has_beams = True
    _beams: int | None = None  # If the config overrides the model's own number.

    def __init__(self, source: Path, beams: int | None = None) -> None:
        super().__init__(source)
        self._beams = beams

    def build(self) -> nn.Module:
        kind = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING.get(type(self.config), None)
        if kind is None and self.config.is_encoder_decoder:
            raise KilnError(
                f"config.yaml: {self.config.model_type} is an encoder-decoder whose input is audio or images, and task "
                "seq2seq takes only text. Use `task: whisper` for Whisper, or write a task of your own."
            )
        if kind is None:
            raise KilnError(
                f"config.yaml: {self.config.model_type} is no encoder-decoder in transformers. Check `source`."
            )
        return stock.build(kind, self.config)

    def layout(self) -> Layout:
        model = self.build()
        return stock.layout(model, type(model)) if isinstance(model, transformers.PreTrainedModel) else super().layout()

    def embeddings(self, model: Any) -> nn.Embedding:
        """Gives the input's table."""
        return model.get_encoder().get_input_embeddings()

    def start_ids(self) -> list[int]:
        given = self.generation_config
        ids = (given.decoder_start_token_id, getattr(self.config, "decoder_start_token_id", None), given.bos_token_id)
        return [token for token in ids if token is not None][:1]

    def memory(self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Gives each decoder layer's cross-attention keys and values, [layers, heads, positions, size].

        Positions of the model's own, if it has any, come before the input's.
        """
        start = torch.tensor([self.start_ids()])
        cache = model(input_ids=input_ids, attention_mask=attention_mask, decoder_input_ids=start, use_cache=True).cache
        return stock_decoder.entries(cache.cross_attention_cache)

    def logits(self, model: nn.Module, prompt: Sequence[int], tokens: Sequence[int]) -> Tensor:
        start = self.start_ids()
        if self._unplaced_id(model) in (*start, *tokens):  # Such a model counts positions otherwise in `generate`.
            step = _stepping(model, prompt, start)
            return torch.stack([step(tokens[:count]) for count in range(len(tokens) + 1)])
        output = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[*start, *tokens]]), use_cache=False)
        return output.logits[0, len(start) - 1 :]

    def advance(self, model: nn.Module, prompt: Sequence[int]) -> Advance:
        if not isinstance(model, transformers.PreTrainedModel):
            return super().advance(model, prompt)
        step = _stepping(model, prompt, self.start_ids())
        return lambda tokens: step(tokens).numpy()

    def history(self, prompt: Sequence[int]) -> Sequence[int]:
        return self.start_ids()

    def positions(self, model: Any, count: int) -> dict[str, Tensor]:
        decoder = model.get_decoder()
        return stock_decoder.position_tables(decoder, count, lambda ids: decoder(ids, use_cache=False))

    def step(self, model: Any, x: Tensor, mask: Tensor, keys: Tensor, values: Tensor, **more: Tensor) -> Any:
        """`more` also has `cross_keys`, `cross_values` and the additive `cross_mask`, [1, 1, 1, positions]."""
        return stock_decoder.cross_step(model, x, mask, keys, values, **more)

    def decoder_inputs(self, model: nn.Module, length: int) -> dict[str, Tensor]:
        ids = torch.zeros(1, self._source_length, dtype=torch.long)
        memory = torch.zeros(self.memory(model, ids, torch.ones_like(ids))[0].shape)
        (layers, heads, positions, size), beams = memory.shape, self._batch
        return {
            "x": torch.zeros(beams, length, self.target_embeddings(model).shape[1]),
            "keys": torch.zeros(layers * beams, heads, self.sizes.cache, size),
            "cross_keys": memory,
            "cross_values": memory.clone(),
            "cross_mask": torch.zeros(1, 1, 1, positions),
        }

    def limit_inputs(self, host: Any) -> dict[str, Input]:
        tokenizer, prefix = host.encoder.tokenizer, host.settings.prefix
        texts = limit_texts(tokenizer, lambda text: len(tokenizer.encode(prefix + text)), host.encoder.limit)
        return {name: Input(text=text) for name, text in texts.items()}

    def for_part(self, name: str) -> Task:
        return _Encoder(self) if name == "encoder" else self

    def case(self, sample: Sample, lengths: Sequence[int]) -> Case:
        prompt = self._prompt(sample.text)
        limit = min(output_limit(len(prompt), self.generation.length_ratio), self._room)
        return Case(sample.name, "L1", prompt, limit, sample=sample)

    def edges(self, cases: Sequence[Case], lengths: Sequence[int]) -> Iterator[Case]:
        """Makes up the shortest input, and the longest, which leaves no padding, with an output to the last slot."""
        texts = " ".join(case.sample.reference or case.sample.text for case in cases if case.sample)
        targets = self.target_tokenizer.encode(texts[:MAX_CHARACTERS], add_special_tokens=False).ids or self.start_ids()
        sources = [token for case in cases for token in case.prompt[:-1]] or cases[0].prompt
        longest = [*self.filler(sources, self._source_length - 1), cases[0].prompt[-1]]
        yield Case("one token", "L1", longest[-1:], tokens=self.filler(targets, min(3, self._room)), golden=True)
        yield Case("a full cache", "L1", longest, tokens=self.filler(targets, self._room))

    def write_decoder_files(self, folder: Path, model: nn.Module, dtype: str, positions: list[str]) -> None:
        settings = self.generation.model_dump(include={"prefix", "length_ratio"}) | {"start_ids": self.start_ids()}
        settings["unplaced_id"] = self._unplaced_id(model)
        self.write_text_files(folder, model, dtype, host="seq2seq", positions=positions, **settings)

    def _unplaced_id(self, model: Any) -> int | None:
        return stock.unplaced_id(model.get_decoder()) if stock.is_stock(model) else None

    @property
    def _batch(self) -> int:
        """Gives the beams that one call takes. A user's own `step` is written for one, and gets them in turns."""
        return (self._beams or saved_beams(self.source)) if self.is_built_in else 1

    @property
    def _room(self) -> int:
        return self.sizes.cache - len(self.start_ids()) + 1

    @property
    def _source_length(self) -> int:
        if self.sizes.source is None:
            raise KilnError(
                "config.yaml: this decoder needs an encoder. Add a graph of its model with `part: encoder`."
            )
        return self.sizes.source

    def _prompt(self, text: str) -> list[int]:
        """Cuts a prompt as the host would.

        Without `truncate`, the encoder's measurement has refused a long one by then.
        """
        cut = {"truncation": True, "max_length": self.sizes.source or USUAL_LENGTH}
        return self.tokenizer(self.generation.prefix + text, **cut)["input_ids"]


def _stepping(model: Any, prompt: Sequence[int], start: Sequence[int]) -> Callable[[Sequence[int]], Tensor]:
    """The function takes the tokens so far, one more with each call, and scores the next from the model's own cache."""
    state = {"encoder_outputs": model.get_encoder()(torch.tensor([prompt])), "use_cache": True}

    def step(tokens: Sequence[int]) -> Tensor:
        output = model(decoder_input_ids=torch.tensor([tokens[-1:] or start]), **state)
        state["cache"] = output.cache
        return output.logits[0, -1]

    return step


class _Encoder(TextEncoder):
    """The encoder is padded, tried and gated as any text encoder is. Its output is the decoder's memory."""

    host = "seq2seq-encoder"

    def __init__(self, whole: Seq2Seq) -> None:
        super().__init__(whole.source)
        self._whole, self.tokenizer, self.output = whole, whole.tokenizer, "cross_keys"

    def build(self) -> nn.Module:
        return self._whole.build()

    def vector_inputs(self, host: Any, folder: Path) -> dict[str, Input]:
        return {}  # Those of the decoder go through the encoder.

    def embeddings(self, model: Any) -> nn.Embedding:
        return self._whole.embeddings(model)

    def encode(self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, **types: Tensor) -> Tensor:
        """Gives a row for each position, for one text."""
        return torch.stack(self._whole.memory(model, input_ids, attention_mask)).movedim(3, 0).flatten(1)[None]

    def part(self, model: nn.Module, name: str, length: int) -> Part:
        def forward(**given: Tensor) -> dict[str, Tensor]:
            return dict(zip(("cross_keys", "cross_values"), self._whole.memory(model, **given), strict=True))

        return replace(super().part(model, name, length), forward=forward)

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        part = self.part(model, name, 5)
        return replace(part, tokens=None, axes=dict.fromkeys(part.inputs, ("", "length")))

    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        return map(_keys_and_values, super().trials(samples, lengths, truncate=truncate))

    def _unpadded(self, samples: Sequence[Sample], lengths: Sequence[int]) -> Iterator[Trial]:
        return map(_keys_and_values, super()._unpadded(samples, lengths))

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return self._whole.metrics(samples)

    def _unplaced_id(self) -> int | None:
        with torch.device("meta"):
            model: Any = self.build()
        return stock.unplaced_id(model.get_encoder()) if stock.is_stock(model) else None

    def samples(self, path: Path) -> list[Sample]:
        return [replace(each, text=self._whole.generation.prefix + each.text) for each in self._whole.samples(path)]


def _keys_and_values(trial: Trial) -> Trial:
    """Gives keys and values as two outputs, so that the larger cannot hide a fault in the other."""

    def split(run: Callable[[Any], Any], given: Any) -> Answer:
        keys, values = np.array_split(run(given), 2, axis=-1)
        return Answer(keys, others=(values,))

    return replace(trial, reference=partial(split, trial.reference), run=partial(split, trial.run))
