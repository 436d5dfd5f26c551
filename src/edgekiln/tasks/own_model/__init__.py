"""Defines the task for any module, given what it takes and how a sample is read. See docs/own-model.md."""

import json
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgekiln.buckets import Bucket, bucket_name, smallest_for, within
from edgekiln.errors import KilnError, first_line
from edgekiln.host.runner import DYNAMIC, Arrays
from edgekiln.host.tensors import BATCH, TensorHost, conformed, mask_for, read_arrays
from edgekiln.limits import USUAL_LENGTH
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.own_model.inputs import Input, Mask
from edgekiln.tasks.own_model.label_axis import check_last_axis
from edgekiln.tasks.own_model.module import OwnModule
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.media import read_any
from edgekiln.tasks.span import Span
from edgekiln.tasks.task import Batch, Task, Trial

__all__ = ["Input", "Mask", "OwnModel", "Sample"]
Sizes = tuple[int, ...]  # One for each axis that varies.


class _MadeUp(Sample):
    """Its `values` are the model's inputs, so the user's `read` never sees it."""


class OwnModel(OwnModule):
    label_axis: int | None = None  # Of the first output. Without it, that is the last, where no other can be meant.

    def read(self, sample: Sample) -> Any:
        """Gives the sample's array, or several by name. The batch axis may be left out."""
        if not sample.files:
            raise KilnError(f"is text, so {type(self).__name__} needs a read() that turns it into arrays.")
        return read_arrays(sample.files[0])

    def score(self, outputs: Arrays, sample: Sample) -> float | None:
        """Gives your own metric, where higher is better. It is taken for the model and for the artifact."""
        return None

    def samples(self, path: Path) -> list[Sample]:
        return read_any(path, self.ignored_fields)

    def batches(self, samples: Sequence[Sample]) -> Iterator[Batch]:
        def run(arrays: Arrays, model: nn.Module) -> Tensor:
            return torch.cat([output.flatten() for output in self._run(model, arrays).values()])

        return (Batch(partial(run, self._arrays(sample))) for sample in samples)

    def trials(self, samples: Sequence[Sample], lengths: Sequence[Bucket], *, truncate: bool) -> Iterator[Trial]:
        if not self._has_length and list(lengths) != [1]:
            raise KilnError(f'config.yaml: no input of {type(self).__name__} has a "length". Set `buckets: [1]`.')
        return self._trials(samples, self._functions(lengths), truncate, padded=True)

    def dynamic_trials(
        self, samples: Sequence[Sample], lengths: Sequence[Bucket], limit: int | None, *, truncate: bool
    ) -> Iterator[Trial]:
        counts = [self._lengths(self._arrays(sample)) for sample in samples]
        longest = self._longest(samples, limit)
        functions = self._functions(lengths) or {DYNAMIC: longest if self._has_length else (1,)}
        yield from self._trials(samples, functions, truncate, padded=False)
        if samples and all(shape[0] == BATCH for shape in self._shapes.values()):
            count = tuple(map(min, *counts, *functions.values()))
            rows = [self._resized(self._arrays(samples[index % len(samples)]), count) for index in range(3)]
            batch = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
            yield self._trial("a batch of 3", next(iter(functions)), batch)

    def own_samples(self, span: Span, folder: Path) -> list[Sample]:
        """Floats are seeded noise from 0 to 1, and integers are ones."""
        least = span.buckets[0] if span.buckets else [self.example_length * self.length_unit] * len(self._axes)
        examples, draw = self._part(nn.Identity(), 1, self._sizes(least)).inputs, np.random.default_rng(0)
        arrays = {name: examples[name].numpy() for name in self._shapes}
        noise = {name: draw.random(x.shape, np.float32) for name, x in arrays.items() if x.dtype.kind == "f"}
        return [_MadeUp(folder, 1, "", values=arrays | noise)]

    def tried_lengths(self, samples: Sequence[Sample], span: Span) -> dict[str, int]:
        sizes = self._functions(span.buckets).values() or [self._longest(samples, span.limit)]
        return dict(zip(self._axes, map(max, zip(*sizes, strict=True)), strict=True)) if self._has_length else {}

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return super().metrics(samples) | (set() if type(self).score is OwnModel.score else {"score", "score_drop"})

    def _longest(self, samples: Sequence[Sample], limit: int | None) -> Sizes:
        counts = [self._lengths(self._arrays(sample)) for sample in samples]
        # With several axes, the usual length on each would be far more than any sample has.
        usual = [USUAL_LENGTH if len(self._axes) == 1 else self.length_unit] * len(self._axes)
        return tuple(
            limit or int(min(max(each), self.max_length() or np.inf)) for each in zip(usual, *counts, strict=True)
        )

    def _check_label_axis(self, arrays: Arrays) -> None:
        if not self.gives_labels or self.label_axis is not None:
            return
        model, counts = self.build().eval(), self._lengths(arrays)

        def shape_at(sizes: Sizes) -> Sequence[int]:
            return next(iter(self._shapes_at(model, self._sizes(sizes)).values()))

        shape = other = shape_at(counts)
        for factor in (2, 0.5) if self._has_length else ():  # The model may not take a longer input.
            with suppress(KilnError):
                other = shape_at(tuple(math.ceil(n * factor / self.length_unit) * self.length_unit for n in counts))
                break
        positions = {size for array in arrays.values() for size in array.shape[1 : -1 if array.ndim > 2 else None]}
        check_last_axis(type(self).__name__, shape, other, positions)

    def _functions(self, buckets: Sequence[Bucket]) -> dict[str, Sizes]:
        return {f"L{bucket_name(bucket)}": tuple(self._sizes(bucket).values()) for bucket in buckets}

    def _arrays(self, sample: Sample) -> dict[str, np.ndarray]:
        try:
            return conformed(sample.values if isinstance(sample, _MadeUp) else self.read(sample), self._shapes)[0]
        except Exception as error:  # It is the user's code, on the user's file.
            cause = (
                str(error)
                if isinstance(error, KilnError)
                else f"read() fails ({first_line(error)}). Mend or remove it."
            )
            raise KilnError(f"{sample.place}: {cause.removeprefix(f'{sample.place}: ')}") from error

    def _lengths(self, arrays: Arrays) -> Sizes:
        sizes = conformed(arrays, self._shapes)[1]
        return tuple(sizes.get(axis, 1) for axis in self._axes)

    def _resized(self, arrays: Arrays, counts: Sizes) -> dict[str, np.ndarray]:
        """Cuts an array to a length, or continues it with itself."""
        resized, sizes = dict(arrays), self._sizes(counts)
        for name, shape in self._shapes.items():
            for index, axis in ((index, str(axis)) for index, axis in enumerate(shape) if axis in sizes):
                resized[name] = resized[name].take(range(sizes[axis]), index, mode="wrap")
        return resized

    def _run(self, model: nn.Module, arrays: Arrays) -> dict[str, Tensor]:
        sizes = conformed(arrays, self._shapes)[1]
        whole = {name: mask_for(self.inputs[name].shape, sizes, sizes) for name in self._masks} | dict(arrays)
        typed = {name: torch.tensor(whole[name]).to(given.dtype) for name, given in self.inputs.items()}
        where = f"at length {bucket_name(self._lengths(arrays))}"
        with self._blamed("forward", where, "Check `inputs`, and their order."):
            return self._named(model, **typed)

    def _trials(
        self, samples: Sequence[Sample], functions: Mapping[str, Sizes], truncate: bool, *, padded: bool
    ) -> Iterator[Trial]:
        if type(self).text_metrics is not Task.text_metrics and type(self).trials is OwnModel.trials:
            raise KilnError(
                f"{type(self).__name__}: has `text_metrics`, which nothing would call or gate, as its answers are no "
                "texts. Give the figure from `score`, and gate that."
            )
        buckets, seen = list(functions.values()), []
        is_exact = padded and not self.takes_padding

        def function_for(counts: Sizes) -> str:
            return next(name for name, bucket in functions.items() if smallest_for(counts, [bucket]))

        for sample in samples:
            arrays = self._arrays(sample)
            seen.append(given := self._lengths(arrays))
            counts = within(given, buckets)
            if counts != given and not truncate:
                raise KilnError(
                    f"{sample.place}: has a length of {bucket_name(given)}, but the largest is "
                    f"{bucket_name(buckets[-1])}. Add a bucket, shorten it, or set `truncate: true` on the graph."
                )
            if is_exact and counts not in buckets:
                raise KilnError(
                    f"{sample.place}: is {bucket_name(given)}, which is no bucket, and padding would change the "
                    "model's output. Add that bucket, resize it in read(), or use a graph without `buckets`."
                )
            reference = partial(self._reference, self._resized(arrays, counts), sample)
            run = partial(self._from_sample, sample)
            yield Trial(sample.name, function_for(counts), reference, run, truncated=counts != given)
        if not seen:
            return
        first, unit = self._arrays(samples[0]), self.length_unit
        self._check_label_axis(first)
        lowest = least = self._least_lengths(first, tuple(map(min, *seen, seen[0])))
        for function, bucket in functions.items():
            wanted = [bucket] if is_exact else [lowest, tuple(size - unit for size in bucket), bucket]
            if not padded and len(bucket) == 1:  # The model may take another path at some lengths in between.
                wanted += [(unit * 2**power,) for power in range(16) if lowest[0] < unit * 2**power < bucket[0]]
            for counts in sorted({tuple(map(min, map(max, each, least), bucket)) for each in wanted}):
                made, name = self._resized(first, counts), f"length {bucket_name(counts)}"
                golden, length = counts == bucket and (padded or bucket == buckets[-1]), bucket if padded else None
                yield self._trial(name, function if padded else function_for(counts), made, length, golden=golden)
                # Without a mask, a model may count on its padding being zeros.
                if padded and counts != bucket and self._masks:
                    yield self._trial(f"{name} and junk", function, made, bucket, junk=True)
            lowest = tuple(size + unit for size in bucket)

    def _least_lengths(self, arrays: Arrays, known: Sizes) -> Sizes:
        """Finds the shortest lengths that the model takes.

        A window may not fit into less, or a variance be undefined.
        """

        def capped(count: int) -> Sizes:
            return tuple(min(count, size) for size in known)

        def runs(count: int) -> bool:
            with torch.no_grad(), suppress(KilnError):
                return all(x.isfinite().all() for x in self._run(model, self._resized(arrays, capped(count))).values())
            return False

        if not (counts := range(self.length_unit, max(known), self.length_unit)):
            return known
        model = self.build().eval()
        return capped(counts[0] if runs(counts[0]) else [*counts, max(known)][bisect_left(counts, True, key=runs)])

    def _trial(
        self,
        name: str,
        function: str,
        arrays: Arrays,
        length: Bucket | None = None,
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
        if self.gives_labels and self.label_axis is not None:
            with self._blamed("forward", f"to give an axis {self.label_axis}", "Check `label_axis`."):
                first = np.moveaxis(first, self.label_axis, -1)
        with self._blamed("score", f"on {sample.place if sample else ''}", "Mend it, or the sample."):
            return Answer(first, score=self.score(outputs, sample) if sample else None, others=tuple(others))
