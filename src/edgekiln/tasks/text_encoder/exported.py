"""Defines what is exported of a text encoder: its module, its graphs and the files that its host reads."""

import inspect
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from edgekiln.errors import KilnError
from edgekiln.graphs.part import Part, Tokens
from edgekiln.host.files import EMBEDDINGS, HOST_FILE, TOKENIZER, Scoring
from edgekiln.host.tasks.text_encoder import DYNAMIC_NAMES, TYPES, HostFile
from edgekiln.host.tasks.text_encoder.entities import has_marked_pieces
from edgekiln.tasks import stock
from edgekiln.tasks.stock.pipelines import scoring_of
from edgekiln.tasks.stock.tokenizer_files import portable
from edgekiln.tasks.task import Task
from edgekiln.tasks.text_encoder.neighbours import zeros_as_padding
from edgekiln.tasks.text_encoder.pooling import pool, unit_length
from edgekiln.tasks.text_encoder.sentence_folder import Embedding, is_cross_encoder, read_activation, read_embedding
from edgekiln.tasks.vector_texts import frames_of
from edgekiln.weights.layout import Layout
from edgekiln.weights.modules import untied
from edgekiln.weights.precision import narrowed
from edgekiln.weights.tensor_file import Weights

_MAPPINGS = {
    "token-classification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "sequence-classification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "masked-lm": "MODEL_FOR_MASKED_LM_MAPPING",
    "question-answering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
}
_EXAMPLE_LENGTH = 23
NO_LIMIT = 10**9


class ExportedEncoder(Task):
    host = "text-encoder"

    def __init__(
        self,
        source: Path,
        head: str | None = None,
        num_labels: int | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
        retrained: bool = False,
        pairs: bool | None = None,
    ) -> None:
        """A sentence-transformers source gives the defaults. Only `retrained` weights may pool otherwise."""
        super().__init__(source)
        own = read_embedding(source) if head == "pooled" and not retrained else None
        if own and pooling not in (None, own.pooling):
            raise KilnError(f"config.yaml: `pooling` is {pooling}, but the source pools by {own.pooling}. Remove it.")
        own = own or Embedding("mean", normalize=True, max_tokens=None)
        self.head, self.num_labels, self._max_tokens = head, num_labels, own.max_tokens
        self.pooling, self.normalize = pooling or own.pooling, own.normalize if normalize is None else normalize
        self._pairs = pairs
        self.per_token = head not in ("sequence-classification", "pooled")
        self.output = "logits" if head in _MAPPINGS else "embedding" if head else "hidden"

    @cached_property
    def gives_labels(self) -> bool:  # type: ignore[override]
        """The values of a regression are no scores to choose among."""
        return self.head in _MAPPINGS and not (self._scoring == "none" and self.config.num_labels > 1)

    def build(self) -> nn.Module:
        return stock.build(self._stock_class(self.head), self.config, pooler=False)

    def encode(
        self, model: nn.Module, input_ids: torch.Tensor, attention_mask: torch.Tensor, **types: torch.Tensor
    ) -> torch.Tensor:
        """Gives hidden states [batch, length, width], or the head's logits.

        Yours gets `token_type_ids` if it names them.
        """
        return self._values(model(input_ids=input_ids, attention_mask=attention_mask, **types))

    def embeddings(self, model: Any) -> nn.Embedding:
        return model.get_input_embeddings()

    def layout(self) -> Layout:
        model = self.build()
        is_stock = isinstance(model, transformers.PreTrainedModel)
        return stock.layout(model, self._stock_class(None)) if is_stock else super().layout()

    def part(self, model: nn.Module, name: str, length: int) -> Part:
        # The last position is padding, so that the model takes its padded path.
        mask = (torch.arange(length)[None] < max(length - 1, 1)).long()
        pad_id = self.embeddings(model).padding_idx or 0
        inputs = {"input_ids": torch.where(mask > 0, int(pad_id == 0), pad_id), "attention_mask": mask}
        inputs |= {name: mask.clone() for name in self.token_inputs}
        return Part(
            lambda **given: {self.output: self._run(model, **given)},
            inputs,
            Tokens(self._table(model), pad_id),
        )

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        length = min(_EXAMPLE_LENGTH, self.max_length() or _EXAMPLE_LENGTH)
        inputs = {name: example.repeat(2, 1) for name, example in self.part(model, name, length).inputs.items()}
        output = DYNAMIC_NAMES.get(self.output, self.output)
        axes = dict.fromkeys(inputs, ("batch", "length"))
        return Part(lambda **given: {output: self._run(model, **given)}, inputs, axes=axes)

    def max_length(self) -> int | None:
        with torch.device("meta"):
            tables = [module for name, module in self.build().named_modules() if name.endswith("position_embeddings")]
        # RoBERTa and its like count positions from after the padding id.
        unused = max((table.padding_idx + 1 for table in tables if getattr(table, "padding_idx", None)), default=0)
        limit = min(self.tokenizer.model_max_length, self._positions - unused if self._positions else NO_LIMIT)
        return limit if limit < NO_LIMIT else None

    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        folder.mkdir()
        (folder / TOKENIZER).write_text(portable(self.tokenizer).to_str(), encoding="utf-8")
        if labels is None and (self.head or "").endswith("classification"):
            labels = self._labels
        self._host_file(labels).save(folder / HOST_FILE)
        if tables is not None:
            name = self._table(untied(self.build()))
            np.save(folder / EMBEDDINGS, narrowed(tables[name], dtype, lambda: f"{tables.path}: {name}"))

    @cached_property
    def config(self) -> Any:
        return stock.read_config(self.source, self.checkpoint_config, self.num_labels)

    @cached_property
    def tokenizer(self) -> Any:
        return stock.read_tokenizer(self.source)

    @cached_property
    def pairs(self) -> bool:
        return self._is_cross_encoder if self._pairs is None else self._pairs

    @cached_property
    def token_inputs(self) -> tuple[str, ...]:
        """Gives the graph's further inputs with a number for each token."""
        if type(self).encode is not ExportedEncoder.encode:
            return (TYPES,) if TYPES in inspect.signature(self.encode).parameters else ()
        given = self.tokenizer("a", "b" if self.pairs else None).get(TYPES, ())
        if not any(given) or not getattr(self.config, "type_vocab_size", 2):
            return ()
        with torch.device("meta"):
            return (TYPES,) if TYPES in inspect.signature(self.build().forward).parameters else ()

    @property
    def _is_cross_encoder(self) -> bool:
        return (
            self.is_built_in and self.head == "sequence-classification" and is_cross_encoder(self.source, self.config)
        )

    def _host_file(self, labels: list[str] | None) -> HostFile:
        return HostFile(
            host=self.host,
            output=self.output,
            per_token=self.per_token,
            pad_id=self._pad_id,
            labels=labels,
            truncation_side=self.tokenizer.truncation_side,
            max_tokens=self._max_tokens,
            pairs=self.pairs,
            activation=read_activation(self.source, self.config) if self._is_cross_encoder or self._ranks else None,
            scoring=self._scoring,
            splits_special_tokens=self.tokenizer.split_special_tokens,
            unplaced_id=self._unplaced_id(),
            frames=frames_of(portable(self.tokenizer), pairs=self.pairs),
            unknown_id=self.tokenizer.unk_token_id,
            marks_pieces=has_marked_pieces(portable(self.tokenizer)),
        )

    @property
    def _labels(self) -> list[str]:
        return self.label_names or [self.config.id2label[index] for index in range(self.config.num_labels)]

    @property
    def _scoring(self) -> Scoring | None:
        """It is None where no pipeline of transformers' says how the logits are read."""
        if not (self.is_built_in and (self.head or "").endswith("classification")):
            return None
        return "softmax" if self.per_token else scoring_of(self.config)

    def _unplaced_id(self) -> int | None:
        if not self.is_built_in:
            return None
        with torch.device("meta"):
            return stock.unplaced_id(self.build())

    @property
    def _ranks(self) -> bool:
        return (
            self.pairs and self.is_built_in and not self.per_token and self.gives_labels and self.config.num_labels == 1
        )

    @property
    def _pad_id(self) -> int:
        return self.tokenizer.pad_token_id or 0

    def _stock_class(self, head: str | None) -> Any:
        kind = getattr(transformers, _MAPPINGS.get(head or "", "MODEL_MAPPING")).get(type(self.config), None)
        if kind is None or self.config.is_encoder_decoder:
            raise KilnError(
                f"config.yaml: {self.config.model_type} is not a text encoder with {head or 'no'} head in "
                "transformers. Check `source` and `head`."
            )
        return kind

    def _table(self, model: nn.Module) -> str:
        table = self.embeddings(model).weight
        return next(name for name, parameter in model.named_parameters() if parameter is table)

    def _values(self, output: Any) -> torch.Tensor:
        """Picks the output from what a stock model returns."""
        return output[0]

    def _run(
        self, model: nn.Module, input_ids: torch.Tensor, attention_mask: torch.Tensor, **token_inputs: torch.Tensor
    ) -> torch.Tensor:
        with zeros_as_padding(self.embeddings(model), attention_mask) if self.is_built_in else nullcontext():
            output = self.encode(model, input_ids, attention_mask, **token_inputs)
        if self.head != "pooled":
            return output
        pooled = pool(output, attention_mask, self.pooling)
        return unit_length(pooled) if self.normalize else pooled

    @property
    def _positions(self) -> int:
        return getattr(self.config, "max_position_embeddings", 0) if (self.source / "config.json").exists() else 0
