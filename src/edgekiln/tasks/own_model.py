"""Defines the task for any module, given what it takes and how a sample is read. See docs/own-model.md."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgekiln.config.targets import USUAL_LENGTH
from edgekiln.errors import KilnError, first_line
from edgekiln.host.runner import DYNAMIC, Arrays
from edgekiln.host.tensors import BATCH, LENGTH, TensorHost, conformed, cut, read_arrays
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.inputs import Input, Mask
from edgekiln.tasks.own_module import OwnModule
from edgekiln.tasks.samples import Sample, read_any
from edgekiln.tasks.task import Batch, Trial

__all__ = ["Input", "Mask", "OwnModel", "Sample"]


class OwnModel(OwnModule):
    def read(self, sample: Sample) -> Any:
        """The sample's array, or several by name. The batch axis may be left out."""
        if not sample.files:
            raise KilnError(f"is text, so {type(self).__name__} needs a read() that turns it into arrays.")
        return read_arrays(sample.files[0])

    def score(self, outputs: Arrays, sample: Sample) -> float | None:
        """Your own metric, where higher is better. It is taken for the model and for the artifact."""
        return None

    def samples(self, path: Path) -> list[Sample]:
        return read_any(path, self.ignored_fields)

    def batches(self, samples: Sequence[Sample]) -> Iterator[Batch]:
        def run(arrays: Arrays, model: nn.Module) -> Tensor:
            return torch.cat([output.flatten() for output in self._run(model, arrays).values()])

        return (Batch(partial(run, self._arrays(sample))) for sample in samples)

    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        if not self._has_length and list(lengths) != [1]:
            raise KilnError(f'config.yaml: no input of {type(self).__name__} has a "length". Set `buckets: [1]`.')
        return self._trials(samples, {f"L{length}": length for length in lengths}, truncate, padded=True)

    def dynamic_trials(
        self, samples: Sequence[Sample], lengths: Sequence[int], limit: int | None, *, truncate: bool
    ) -> Iterator[Trial]:
        counts = [self._length(self._arrays(sample)) for sample in samples]
        longest = limit or min(max([USUAL_LENGTH, *counts]), self.max_length() or np.inf)
        functions = {f"L{length}": length for length in lengths} or {DYNAMIC: int(longest) if self._has_length else 1}
        yield from self._trials(samples, functions, truncate, padded=False)
        if samples and all(shape[0] == BATCH for shape in self._shapes.values()):
            count = min(*counts, *functions.values())
            rows = [self._resized(self._arrays(samples[index % len(samples)]), count) for index in range(3)]
            batch = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
            yield self._trial("a batch of 3", next(iter(functions)), batch)

    def _arrays(self, sample: Sample) -> dict[str, np.ndarray]:
        try:
            return conformed(self.read(sample), self._shapes)[0]
        except Exception as error:  # It is the user's code, on the user's file.
            cause = (
                str(error)
                if isinstance(error, KilnError)
                else f"read() fails ({first_line(error)}). Mend or remove it."
            )
            raise KilnError(f"{sample.place}: {cause.removeprefix(f'{sample.place}: ')}") from error

    def _length(self, arrays: Arrays) -> int:
        return conformed(arrays, self._shapes)[1].get(LENGTH, 1)

    def _resized(self, arrays: Arrays, count: int) -> dict[str, np.ndarray]:
        """Cut, or continued with itself."""
        resized = dict(arrays)
        for name, shape in self._shapes.items():
            for axis in (axis for axis, each in enumerate(shape) if each == LENGTH):
                resized[name] = resized[name].take(range(count), axis, mode="wrap")
        return resized

    def _run(self, model: nn.Module, arrays: Arrays) -> dict[str, Tensor]:
        sizes = conformed(arrays, self._shapes)[1]
        ones = np.ones((sizes.get(BATCH, 1), sizes.get(LENGTH, 1)))
        typed = {name: torch.tensor(arrays.get(name, ones)).to(given.dtype) for name, given in self.inputs.items()}
        with self._blamed("forward", f"at length {sizes.get(LENGTH, 1)}", "Check `inputs`, and their order."):
            return self._named(model, **typed)

    def _trials(
        self, samples: Sequence[Sample], functions: Mapping[str, int], truncate: bool, *, padded: bool
    ) -> Iterator[Trial]:
        largest, shortest = max(functions.values()), None
        for sample in samples:
            arrays = self._arrays(sample)
            count = self._length(arrays)
            if count > largest and not truncate:
                raise KilnError(
                    f"{sample.place}: has a length of {count}, but the largest is {largest}. "
                    "Add a bucket, shorten it, or set `truncate: true` on the graph."
                )
            function = next(name for name, length in functions.items() if length >= min(count, largest))
            reference = partial(self._reference, cut(arrays, self._shapes, LENGTH, slice(largest)), sample)
            yield Trial(sample.name, function, reference, partial(self._from_sample, sample), truncated=count > largest)
            shortest = min(shortest or count, count)
        if not shortest:
            return
        first, unit = self._arrays(samples[0]), self.length_unit
        lowest = least = self._least_length(first, shortest)
        for function, length in functions.items():
            for count in sorted({min(max(each, least), length) for each in (lowest, length - unit, length)}):
                made, golden = self._resized(first, count), count == length and (padded or length == largest)
                yield self._trial(f"length {count}", function, made, length if padded else None, golden=golden)
                # Without a mask, a model may count on its padding being zeros.
                if padded and count < length and self._mask:
                    yield self._trial(f"length {count} and junk", function, made, length, junk=True)
            lowest = length + unit

    def _least_length(self, arrays: Arrays, known: int) -> int:
        """That the model takes. A window may not fit into less, or a variance be undefined."""

        def runs(count: int) -> bool:
            with torch.no_grad(), suppress(KilnError):
                return all(x.isfinite().all() for x in self._run(model, self._resized(arrays, count)).values())
            return False

        if not (counts := range(self.length_unit, known, self.length_unit)):
            return known
        model = self.build().eval()
        return counts[0] if runs(counts[0]) else [*counts, known][bisect_left(counts, True, key=runs)]

    def _trial(
        self,
        name: str,
        function: str,
        arrays: Arrays,
        length: int | None = None,
        *,
        golden: bool = False,
        junk: bool = False,
    ) -> Trial:
        def run(host: TensorHost) -> Answer:
            return self._answer(host.run(arrays, length, junk=junk), None)

        return Trial(name, function, partial(self._reference, arrays, None), run, True, golden)

    def _reference(self, arrays: Arrays, sample: Sample | None, model: nn.Module) -> Answer:
        return self._answer({name: x.numpy() for name, x in self._run(model, arrays).items()}, sample)

    def _from_sample(self, sample: Sample, host: TensorHost) -> Answer:
        """A host's own code ships, so it is run too."""
        is_own = type(host).prepare is not TensorHost.prepare
        given = host.prepare(str(sample.files[0]) if sample.files else sample.text) if is_own else self._arrays(sample)
        outputs = host.run(given)
        if type(host).finish is not TensorHost.finish:
            json.dumps(host.finish(outputs))
        return self._answer(outputs, sample)

    def _answer(self, outputs: Arrays, sample: Sample | None) -> Answer:
        first, *others = outputs.values()
        with self._blamed("score", f"on {sample.place if sample else ''}", "Mend it, or the sample."):
            return Answer(first, score=self.score(outputs, sample) if sample else None, others=tuple(others))
