"""Holds what the two tasks that write text share: tokenizers, rules, tables and chrF."""

import copy
from collections.abc import Sequence
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import sacrebleu
import torch
import transformers
from tokenizers import Tokenizer, models
from torch import Tensor, nn

from edgekiln.config.generation import Ban
from edgekiln.errors import KilnError
from edgekiln.host.files import EMBEDDINGS, HOST_FILE, TOKENIZER
from edgekiln.host.generation.decoding import Decoded, Rules
from edgekiln.host.generation.settings import DecoderFile
from edgekiln.host.generation.token_rules import banned
from edgekiln.host.vectors import Input
from edgekiln.tasks import stock
from edgekiln.tasks.answers import Texts
from edgekiln.tasks.generation.config import beams, read_generation_config, sampling, score_rules
from edgekiln.tasks.generation.generative import Generative
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.scores import Graded, Scorer
from edgekiln.tasks.stock.tokenizer_files import portable
from edgekiln.tasks.vector_texts import limit_texts, short_texts
from edgekiln.weights.precision import narrowed

_GREEDY = {"do_sample": False, "num_return_sequences": 1, "max_length": None, "cache_implementation": None}
_GREEDY |= {"use_cache": True, "output_logits": True, "return_dict_in_generate": True}
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_VECTOR_TOKENS = 4


class TextGeneration(Generative):
    has_beams = False  # Whether its host can search with them.

    @cached_property
    def config(self) -> Any:
        return stock.read_config(self.source, self.checkpoint_config)

    @cached_property
    def tokenizer(self) -> Any:
        return stock.read_tokenizer(self.source)

    @cached_property
    def target_tokenizer(self) -> Tokenizer:
        """Gives the tokenizer of the output."""
        return portable(self.tokenizer, of_output=True)

    @cached_property
    def generation_config(self) -> Any:
        return read_generation_config(self.source, self.generation.overrides, has_beams=self.has_beams)

    def remarks(self) -> list[str]:
        samples = self.generation_config.do_sample
        return (
            ["its generation config sets do_sample, but the release decodes greedily unless asked"] if samples else []
        )

    def samples(self, path: Path) -> list[Sample]:
        self.rules()  # Whatever is refused there is then refused before anything is converted.
        return super().samples(path)

    def vector_inputs(self, host: Any, folder: Path) -> dict[str, Input]:
        """Most are only tokenized, since decoding takes long and its tokenizing is the same."""
        inputs = {name: Input(text=text) for name, text in short_texts(host.tokenizer).items()}
        for name in ("plain", "accents"):
            inputs[name].max_new_tokens = _VECTOR_TOKENS
        return inputs | self.limit_inputs(host)

    def limit_inputs(self, host: Any) -> dict[str, Input]:
        texts = limit_texts(host.tokenizer, lambda text: len(host.prompt(text)), self.sizes.cache)
        return {name: Input(text=text, max_new_tokens=1 if "over" in name else None) for name, text in texts.items()}

    def decoded(self, model: Any, prompt: Sequence[int], limit: int) -> Decoded:
        """Decodes by transformers' own `generate`, so that the host's loop and rules are checked against it."""
        if not self.is_built_in:
            return super().decoded(model, prompt, limit)

        def apply_bans(history: Tensor, scores: Tensor) -> Tensor:
            return scores.index_fill(1, torch.tensor(banned(self.bans(), history[0].tolist())).long(), -torch.inf)

        config, ids = copy.deepcopy(self.generation_config), torch.tensor([prompt])
        vars(config).update(_GREEDY, max_new_tokens=limit, eos_token_id=self.end_ids() or None)
        model.generation_config = config  # Or the model's own would fill in what was overridden with null.
        given = {"attention_mask": torch.ones_like(ids), "logits_processor": [apply_bans]}
        if self.config.is_encoder_decoder:  # The one that `generate` makes has only as many layers as T5's encoder.
            given["cache"] = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        if (config.num_beams or 1) > 1:
            config.output_logits = False
            return Decoded(model.generate(ids, **given).sequences[0, len(self.history(prompt)) :].tolist())
        output = model.generate(ids, **given)
        return Decoded(output.sequences[0, -len(output.logits) :].tolist(), [row[0].numpy() for row in output.logits])

    def end_ids(self) -> list[int]:
        given = self.generation_config.eos_token_id
        ids = getattr(self.config, "eos_token_id", None) if given is None else given
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

    def bans(self) -> list[Ban]:
        return self.generation.bans

    def target_embeddings(self, model: Any) -> Tensor:
        """Gives the rows that the host looks up and gives as `x`."""
        decoder = model.get_decoder() if self.config.is_encoder_decoder else model
        table = decoder.get_input_embeddings()
        return table.weight * getattr(table, "embed_scale", 1)

    def rules(self) -> Rules:
        size = self.target_tokenizer.get_vocab_size()
        if unknown := [token for ban in self.bans() for token in ban.forbid if token >= size]:
            raise KilnError(f"config.yaml: a ban names id {unknown[0]}, but the vocabulary has {size}. Remove it.")
        return Rules(
            self.end_ids(), self.bans(), score_rules(self.generation_config), beams=beams(self.generation_config)
        )

    def text_of(self, tokens: Sequence[int]) -> str:
        ends = self.end_ids()
        tokenizer = self.tokenizer if self.is_built_in else self.target_tokenizer
        return tokenizer.decode([token for token in tokens if token not in ends], skip_special_tokens=True)

    @property
    def scorer(self) -> Scorer:
        return Scorer("chrF", _chrf)

    def text_metrics(self, texts: Sequence[Texts]) -> dict[str, float]:
        metrics: dict[str, float] = {"empty_outputs": sum(not each.artifact.strip() for each in texts)}
        if given := [each for each in texts if each.truth]:
            truths = [[str(each.truth) for each in given]]
            ours = sacrebleu.corpus_chrf([each.artifact for each in given], truths).score
            theirs = sacrebleu.corpus_chrf([each.model for each in given], truths).score
            metrics |= {"chrf": ours, "model_chrf": theirs, "chrf_drop": theirs - ours}
        return metrics

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        scored = {"chrf", "chrf_drop"} if any(sample.reference for sample in samples) else set()
        return super().metrics(samples) | {"empty_outputs"} | scored

    def filler(self, ids: Sequence[int], count: int) -> list[int]:
        return list(islice(cycle(ids), count))

    def write_text_files(self, folder: Path, model: nn.Module, dtype: str, **settings: Any) -> None:
        rules = self.rules()
        (folder / TOKENIZER).write_text(self.target_tokenizer.to_str(), encoding="utf-8")
        if not self.sizes.looks_up:
            table = self.target_embeddings(model).detach().numpy()
            np.save(folder / EMBEDDINGS, narrowed(table, dtype, lambda: "The decoder's embedding table"))
        file = DecoderFile(end_ids=list(rules.end_ids), bans=list(rules.bans), score_rules=rules.settings, **settings)
        file.clean_up, file.sampling = self._clean_up(), sampling(self.generation_config)
        file.beams = rules.beams
        file.splits_special_tokens = self.tokenizer.split_special_tokens
        file.save(folder / HOST_FILE)

    def _clean_up(self) -> list[tuple[str, str]]:
        """Gives the spaces that transformers takes out of a decoded text, which it never does after BPE."""
        is_bpe = isinstance(self.target_tokenizer.model, models.BPE)
        if not self.is_built_in or is_bpe or not self.tokenizer.clean_up_tokenization_spaces:
            return []
        return [(old, self.tokenizer.clean_up_tokenization(old)) for old in _SPACED]


def _chrf(answers: Sequence[str], truths: Sequence[str]) -> Graded:
    merits = [sacrebleu.sentence_chrf(answer, [truth]).score for answer, truth in zip(answers, truths, strict=True)]
    return Graded({"score": sacrebleu.corpus_chrf(list(answers), [list(truths)]).score}, merits)
