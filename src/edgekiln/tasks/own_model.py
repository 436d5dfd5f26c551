"""A task for any module: say what it takes and how a sample is read. docs/own-model.md has the whole interface."""

import inspect
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgekiln.config.targets import USUAL_LENGTH
from edgekiln.errors import KilnError, first_line, some
from edgekiln.graphs.part import Part
from edgekiln.host.files import HOST_FILE, OWN_HOST, TensorFile
from edgekiln.host.runner import DYNAMIC, Arrays
from edgekiln.host.tensors import BATCH, LENGTH, TensorHost, conformed, cut, read_arrays
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.samples import Sample, read_any
from edgekiln.tasks.task import Batch, Task, Trial
from edgekiln.weights.tensor_file import Weights

__all__ = ["Input", "Mask", "OwnModel", "Sample"]


class Input:
    """Each axis is a number, "batch" (the first only) or "length", which is bucketed or dynamic."""

    def __init__(self, *shape: int | str, dtype: str = "float32") -> None:
        if (
            not shape
            or BATCH in shape[1:]
            or not all(axis in (BATCH, LENGTH) or isinstance(axis, int) for axis in shape)
        ):
            raise KilnError(f'Input{shape}: each axis must be a number or "length", and the first may be "batch".')
        self.shape, self.dtype = shape, dtype


class Mask(Input):
    """An input that the host fills: [batch, length], with 1 on real positions and 0 on padding."""

    def __init__(self) -> None:
        super().__init__(BATCH, LENGTH)


class OwnModel(Task):
    inputs: Mapping[str, Input]
    outputs: Sequence[str] = ("output",)
    host: type[TensorHost] = TensorHost
    example_length = 37  # One that the model takes, for capturing a dynamic length.

    def forward(self, model: nn.Module, **inputs: Tensor) -> Any:
        """A tensor for each name in `outputs`, in order or by name."""
        return model(*inputs.values())

    def read(self, sample: Sample) -> Any:
        """The sample's array, or several by name. The batch axis may be left out."""
        if not sample.files:
            raise KilnError(f"is text, so {type(self).__name__} needs a read() that turns it into arrays.")
        return read_arrays(sample.files[0])

    def score(self, outputs: Arrays, sample: Sample) -> float | None:
        """Your own metric, where higher is better. It is taken for the model and for the artifact."""
        return None

    def samples(self, path: Path) -> list[Sample]:
        return read_any(path)

    def part(self, model: nn.Module, name: str, length: int) -> Part:
        return self._part(model, 1, length)

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        return self._part(model, 2, self.example_length * self.length_unit)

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

    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        folder.mkdir()
        model, unit = self.build().eval(), self.length_unit
        with torch.no_grad():
            parts = [self.part(model, "", count * unit) for count in (self.example_length, self.example_length // 2)]
            long, short = ({name: x.shape for name, x in part.forward(**part.inputs).items()} for part in parts)
        growing = {name: [i for i, size in enumerate(long[name]) if size != short[name][i]] for name in long}
        shapes: dict[str, Any] = {name: list(given.shape) for name, given in self.inputs.items()}
        own_class = None if self.host is TensorHost else self.host.__name__
        if own_class:
            source = inspect.getfile(self.host)
            if source == inspect.getfile(type(self)):
                raise KilnError(f"{source}: its host's file is shipped. Move {own_class} into a file of its own.")
            shutil.copyfile(source, folder / OWN_HOST)
        settings = TensorFile(host="tensors", own_class=own_class, inputs=shapes, mask=self._mask, outputs=growing)
        settings.save(folder / HOST_FILE)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int | str, ...]]:
        """Of the inputs that a sample gives."""
        inputs = getattr(self, "inputs", None)
        if not isinstance(inputs, Mapping) or not inputs or not all(isinstance(x, Input) for x in inputs.values()):
            raise KilnError(f'{type(self).__name__}: has no usable `inputs`. Write them as {{"x": Input("batch", 3)}}.')
        return {name: given.shape for name, given in inputs.items() if not isinstance(given, Mask)}

    @property
    def _mask(self) -> str | None:
        given = self._shapes
        return next((name for name in self.inputs if name not in given), None)

    @property
    def _has_length(self) -> bool:
        return any(LENGTH in shape for shape in self._shapes.values())

    def _part(self, model: nn.Module, rows: int, length: int) -> Part:
        sizes, examples, axes = {BATCH: rows, LENGTH: length}, {}, {}
        mask = self._mask
        for name, given in self.inputs.items():
            shape = [sizes[axis] if isinstance(axis, str) else axis for axis in given.shape]
            examples[name] = torch.ones(shape, dtype=getattr(torch, given.dtype))
            axes[name] = tuple(axis if isinstance(axis, str) else "" for axis in given.shape)
        return Part(partial(self._named, model), examples, axes=axes, mask=mask)

    def _named(self, model: nn.Module, **inputs: Tensor) -> dict[str, Tensor]:
        given, names = self.forward(model, **inputs), [self.outputs] if isinstance(self.outputs, str) else self.outputs
        if isinstance(given, Mapping):
            given = [given[name] for name in names if name in given]
        found = list(given) if isinstance(given, list | tuple) else [given]
        if len(found) != len(names) or not all(isinstance(each, Tensor) for each in found):
            raise KilnError(
                f"{type(self).__name__}: forward() must give a tensor for each of `outputs` ({some(names)}). "
                "Name what it gives there, or override forward()."
            )
        return dict(zip(names, found, strict=True))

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
        typed = {name: torch.tensor(arrays.get(name, ones).astype(given.dtype)) for name, given in self.inputs.items()}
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
        for function, length in functions.items() if shortest else ():
            # The model may not take less than any sample has.
            counts = {min(shortest or 1, length), max(length - self.length_unit, 1), length}
            for count in sorted(counts):
                made = self._resized(self._arrays(samples[0]), count)
                golden = count == length and (padded or length == largest)
                yield self._trial(f"length {count}", function, made, length if padded else None, golden=golden)

    def _trial(
        self, name: str, function: str, arrays: Arrays, length: int | None = None, *, golden: bool = False
    ) -> Trial:
        def run(host: TensorHost) -> Answer:
            # Without a mask, a model may count on its padding being zeros.
            return self._answer(host.run(arrays, length, junk=self._mask is not None), None)

        return Trial(name, function, partial(self._reference, arrays, None), run, True, golden)

    def _reference(self, arrays: Arrays, sample: Sample | None, model: nn.Module) -> Answer:
        return self._answer({name: x.numpy() for name, x in self._run(model, arrays).items()}, sample)

    def _from_sample(self, sample: Sample, host: TensorHost) -> Answer:
        """A host's own preparation ships, so it is judged too."""
        is_own = type(host).prepare is not TensorHost.prepare
        given = host.prepare(str(sample.files[0]) if sample.files else sample.text) if is_own else self._arrays(sample)
        return self._answer(host.run(given), sample)

    def _answer(self, outputs: Arrays, sample: Sample | None) -> Answer:
        first, *others = outputs.values()
        return Answer(first, score=self.score(outputs, sample) if sample else None, others=tuple(others))
