"""Holds what the tasks that generate share: the decoder's interface, its calibration and its trials."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgekiln.errors import KilnError
from edgekiln.graphs.masks import MASKED
from edgekiln.graphs.part import Part
from edgekiln.host.generation.beams import search
from edgekiln.host.generation.decoding import Advance, Decoded, Rules, decode
from edgekiln.tasks.answers import Answer, Timing
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.task import Batch, Task, Trial
from edgekiln.weights.modules import fill
from edgekiln.weights.tensor_file import Weights

Prompt = Any  # Token ids, or a code predictor's two vectors.


@dataclass
class Case:
    """Holds one input, and the tokens that the artifact is led along: the model's own, unless they are made up."""

    name: str
    function: str
    prompt: Prompt
    limit: int = 0
    tokens: Sequence[int] | None = None
    sample: Sample | None = None
    golden: bool = False


class Generative(Task):
    gives_labels = True
    # One near tie would be a large share of a single function's few tokens.
    pooled_metrics = frozenset(
        {"label_agreement", "text_agreement", "chrf", "model_chrf", "chrf_drop", "empty_outputs"}
        | {"kl_mean", "kl_edges", "runtime_kl_ratio", "perplexity_ratio"}
    )
    output = "logits"
    prefills = False  # Whether `step` takes several tokens at once.

    @abstractmethod
    def logits(self, model: nn.Module, prompt: Prompt, tokens: Sequence[int]) -> Tensor:
        """Runs the model's own forward pass, as the reference.

        Row i scores what follows tokens[:i], up to all of them.
        """

    @abstractmethod
    def step(self, model: nn.Module, x: Tensor, mask: Tensor, keys: Tensor, values: Tensor, **more: Tensor) -> Any:
        """Gives the output, and the new keys and values as [layers, heads, n, size].

        `x` is [1, n, width]. `keys` and `values` are [layers, heads, slots, size], and the new ones go behind them:
        the additive `mask` is [1, 1, n, slots + n]. `more` has a row for each token from each table of `positions`.
        """

    @abstractmethod
    def positions(self, model: nn.Module, count: int) -> dict[str, Tensor]:
        """Tables with a row for each position."""

    @abstractmethod
    def decoder_inputs(self, model: nn.Module, length: int) -> dict[str, Tensor]:
        """Examples of `x` and `keys`, and of any inputs that are the task's own."""

    @abstractmethod
    def case(self, sample: Sample, lengths: Sequence[int]) -> Case: ...

    @abstractmethod
    def edges(self, cases: Sequence[Case], lengths: Sequence[int]) -> Iterator[Case]:
        """Makes up inputs that use every function and fill the cache. One is golden."""

    @abstractmethod
    def text_of(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def write_decoder_files(self, folder: Path, model: nn.Module, dtype: str, positions: list[str]) -> None: ...

    def rules(self) -> Rules:
        return Rules()

    def history(self, prompt: Prompt) -> Sequence[int]:
        """Gives the tokens in front of the first new one."""
        return ()

    def advance(self, model: nn.Module, prompt: Prompt) -> Advance:
        """Gives the next token's logits.

        Override it if the model has a cache of its own: this runs the whole sequence again for each token.
        """
        return lambda tokens: self.logits(model, prompt, tokens)[-1].numpy()

    def decoded(self, model: nn.Module, prompt: Prompt, limit: int) -> Decoded:
        """Gives the model's own output. After a beam search it has no scores."""
        rules, before = self.rules(), self.history(prompt)
        if rules.beams.num_beams == 1:
            return decode(self.advance(model, prompt), limit, rules, before)

        def advance(beams: Sequence[Sequence[int]], parents: Sequence[int]) -> np.ndarray:
            return np.stack([self.logits(model, prompt, beam)[-1].numpy() for beam in beams])

        return search(advance, limit, rules, before)

    def part(self, model: nn.Module, name: str, length: int) -> Part:
        if length > 1 and not self.prefills:
            raise KilnError("config.yaml: this decoder takes one token at a time. Remove its `buckets`.")
        slots = self.sizes.cache
        with torch.no_grad():
            own = self.decoder_inputs(model, length)
            tables = {
                key: torch.zeros(len(own["x"]), length, *rows.shape[1:])
                for key, rows in self.positions(model, slots).items()
            }
        inputs = {
            "x": own["x"],
            "mask": torch.zeros(1, 1, 1, slots),
            "keys": own["keys"],
            "values": own["keys"].clone(),
        }

        def forward(x: Tensor, mask: Tensor, **given: Tensor) -> dict[str, Tensor]:
            order = torch.arange(x.shape[1])
            causal = (order > order[:, None]).float()[None, None] * MASKED
            whole = torch.cat([mask + torch.zeros(x.shape[1], 1), causal], -1)
            return dict(zip((self.output, "new_keys", "new_values"), self.step(model, x, whole, **given), strict=True))

        return Part(
            forward, inputs | tables | own, axes={} if length == 1 else dict.fromkeys(["x", *tables], ("", "length"))
        )

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        return self.part(model, name, 3 if self.prefills else 1)

    def batches(self, samples: Sequence[Sample]) -> Iterator[Batch]:
        for case in (self.case(sample, [1]) for sample in samples):
            yield Batch(partial(self._forced, case), prepare=partial(self._tokens, case))

    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        cases = [self.case(sample, lengths) for sample in samples]
        for case in cases:
            truth = (case.sample.reference or None) if case.sample else None
            reference, run, quick = (partial(each, case) for each in (self._answer, self._hosts_answer, self._values))
            yield Trial(case.name, case.function, reference, run, truth=truth, quick=quick)
        edges = list(self.edges(cases, lengths)) if cases else []
        for case in edges:
            reference, run = partial(self._values, case), partial(self._hosts_values, case)
            yield Trial(case.name, case.function, reference, run, True, case.golden)
        if edges:
            first, last = edges[0], edges[-1]
            yield Trial(
                "after another input", first.function, partial(self._values, first), partial(_twice, first, last), True
            )

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return {"label_agreement", "text_agreement"}

    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        assert tables
        folder.mkdir()
        model = fill(self.build(), tables)
        with torch.no_grad():
            positions = self.positions(model, self.sizes.cache)
        for name, table in positions.items():
            np.save(folder / f"{name}.npy", table.contiguous().numpy())
        self.write_decoder_files(folder, model, dtype, list(positions))

    def _decode(self, case: Case, model: nn.Module) -> Decoded:
        with torch.no_grad():
            decoded = self.decoded(model, case.prompt, case.limit)
        case.tokens = decoded.tokens
        return decoded

    def _tokens(self, case: Case, model: nn.Module) -> Sequence[int]:
        return self._decode(case, model).tokens if case.tokens is None else case.tokens

    def _forced(self, case: Case, model: nn.Module) -> Tensor:
        return self.logits(model, case.prompt, self._tokens(case, model)[:-1])

    def _values(self, case: Case, model: nn.Module) -> np.ndarray | Answer:
        return self._forced(case, model).numpy()

    def _answer(self, case: Case, model: nn.Module) -> Answer:
        decoded = self._decode(case, model)
        scores = np.stack(decoded.scores) if decoded.scores else self._forced(case, model).numpy()
        return Answer(scores, self.text_of(decoded.tokens))

    def _hosts_values(self, case: Case, host: Any) -> np.ndarray | Answer:
        return _values(case, host)

    def _hosts_answer(self, case: Case, host: Any) -> Answer:
        prompt = host.prompt(case.sample.text) if case.sample and case.sample.text else case.prompt
        return answer_of(case, host, prompt, host.decode(prompt, case.limit))


def answer_of(case: Case, host: Any, prompt: Prompt, own: Decoded) -> Answer:
    """While the artifact chooses as the model did, its `own` run is also the teacher-forced one."""
    tokens = own.tokens if case.tokens is None else case.tokens  # A shipped version is run without the model.
    led = own if own.tokens == tokens and own.scores else host.decode(prompt, 0, tokens)
    return Answer(np.stack(led.scores), host.text_of(own.tokens), Timing(own.encoder_seconds, own.step_seconds))


def _values(case: Case, host: Any) -> np.ndarray:
    return np.stack(host.decode(case.prompt, 0, case.tokens).scores)


def _twice(case: Case, between: Case, host: Any) -> np.ndarray:
    first = _values(case, host)
    host.decode(between.prompt, 0, list(between.tokens or ())[:3])
    if not np.array_equal(first, again := _values(case, host)):
        raise KilnError("the same input gives another output after a second input, so state is left over")
    return again
