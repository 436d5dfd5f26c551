"""Runs a model of the user's own: checks the arrays, pads them to a bucket, and cuts the padding off the result."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from edgekiln.buckets import Bucket, bucket_name, sizes_of, smallest_for, within
from edgekiln.errors import KilnError, some
from edgekiln.host.base import Host
from edgekiln.host.files import HOST_FILE, AnyHostFile
from edgekiln.host.functions import Functions, TruncatedInput, padded
from edgekiln.host.runner import Arrays, Runner

BATCH, LENGTH = "batch", "length"
Shapes = Mapping[str, Sequence[int | str]]


class Growth(BaseModel):
    """An output's axis is `size` long from the input length `since` on, and `step` more for every `stride`."""

    axis: int
    size: int
    since: int
    stride: int
    step: int
    along: str = "length"  # The inputs' axis.

    def at(self, length: int) -> int:
        return self.size + self.step * ((length - self.since) // self.stride)


class TensorFile(AnyHostFile):
    inputs: dict[str, list[int | str]]
    mask: str | None  # The input that the host fills.
    outputs: dict[str, list[Growth]]
    length_unit: int = 1
    more_masks: list[str] = []  # Those after the first.
    pads: bool = True  # If not, an input must have the sizes of a bucket.


def read_arrays(path: str | Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        loaded = np.load(path)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError) as error:
        cause = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else "is not a NumPy file"
        raise KilnError(f"{path}: {cause}. Use a .npy file, or a .npz with each input's name.") from error


def conformed(given: Any, shapes: Shapes) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """Gives the arrays, with a batch axis where they lack theirs, and the size of each named axis."""
    arrays = dict(given) if isinstance(given, Mapping) else {next(iter(shapes)): given}
    if arrays.keys() != shapes.keys():
        raise KilnError(f"The input has {some(arrays)}, and the model takes {some(shapes, 9)}.")
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        array = np.asarray(arrays[name])
        array = arrays[name] = array[None] if shape[0] in (BATCH, 1) and array.ndim == len(shape) - 1 else array
        pairs = zip(shape, array.shape, strict=False)
        wanted = tuple(sizes.setdefault(axis, size) if isinstance(axis, str) else axis for axis, size in pairs)
        if array.ndim != len(shape) or wanted != array.shape or not array.size or array.dtype.kind not in "fiub":
            raise KilnError(
                f"The input {name} is {array.dtype} {list(array.shape)}, and the model takes {list(shape)}."
            )
    return arrays, sizes


def cut(arrays: Arrays, shapes: Shapes, axis: str, part: slice) -> dict[str, np.ndarray]:
    return {
        name: x[tuple(part if each == axis else slice(None) for each in shapes[name])] for name, x in arrays.items()
    }


def varying(shapes: Shapes) -> list[str]:
    """Gives the axes that a bucket gives sizes for, in its order."""
    return list(dict.fromkeys(x for shape in shapes.values() for x in shape if isinstance(x, str) and x != BATCH))


def mask_for(shape: Sequence[int | str], sizes: Mapping[str, int], padded_to: Mapping[str, int]) -> np.ndarray:
    mask = np.ones([sizes.get(str(axis), 1) for axis in shape], bool)
    for index, axis in enumerate(shape[1:], 1):
        mask = padded(mask, padded_to[str(axis)], index)
    return mask


class TensorHost(Host):
    """Runs a model on arrays. For a host of your own, override `prepare` and `finish`."""

    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        super().__init__(runner)
        self.folder, self.truncate = folder, truncate
        self.settings, self.functions = TensorFile.load(folder / HOST_FILE), Functions(runner)
        self._masks = [*filter(None, [self.settings.mask]), *self.settings.more_masks]
        self._shapes = {name: shape for name, shape in self.settings.inputs.items() if name not in self._masks}
        self._axes = varying(self._shapes) or [LENGTH]
        self._types = next(iter(runner.functions.values())).inputs

    def prepare(self, given: str) -> Any:
        """Turns a file's path or a text into the input array, or into several by name."""
        try:
            return read_arrays(given)
        except KilnError as error:
            takes = ", ".join(f"{name} as {self._types[name].dtype} {shape}" for name, shape in self._shapes.items())
            raise KilnError(f"{error} This release takes {takes}.") from error

    def finish(self, outputs: Arrays) -> dict[str, Any]:
        """Turns the outputs into an answer that JSON can hold."""
        return {name: values.tolist() for name, values in outputs.items()}

    def answer(self, given: str) -> dict[str, Any]:
        """Gives what `edgekiln run` prints."""
        return self.finish(self.run(self.prepare(given)))

    def warm(self) -> None:
        self.functions.warm()

    def run(self, inputs: Any, length: Bucket | None = None, *, junk: bool = False) -> dict[str, np.ndarray]:
        """Gives the outputs by name, with their batch axis.

        `length` picks a bucket other than the smallest that fits.
        """
        arrays, sizes = conformed(inputs, self._shapes)
        given, rows = tuple(sizes.get(axis, 1) for axis in self._axes), sizes.get(BATCH, 1)
        longest, tried = self.functions.longest, self.functions.tried
        buckets = self.functions.buckets or [[min(tried.get(axis, longest), longest) for axis in self._axes]]
        counts = within(given, buckets)
        if counts != given and not self.truncate:
            raise KilnError(
                f"The input's {' x '.join(self._axes)} is {bucket_name(given)}, and this release takes "
                f"{bucket_name(buckets[-1])} at most. Split it, add a bucket or raise `max_length`, or set "
                "`truncate: true` on the graph."
            )
        if counts != given:
            warnings.warn(f"A length of {bucket_name(given)} was cut to {bucket_name(counts)}.", TruncatedInput, 2)
            for axis, count in zip(self._axes, counts, strict=True):
                arrays = cut(arrays, self._shapes, axis, slice(count))
        bucket = sizes_of(length or smallest_for(counts, self.functions.buckets) or counts)
        self._check(arrays, counts, bucket)
        real, whole = (dict(zip(self._axes, each, strict=True)) for each in (counts, bucket))
        if rows == 1 or self._takes_batches:
            return self._call(arrays, real | {BATCH: rows}, whole, junk)
        each = [self._call(cut(arrays, self._shapes, BATCH, slice(i, i + 1)), real, whole, junk) for i in range(rows)]
        return {name: np.concatenate([outputs[name] for outputs in each]) for name in each[0]}

    def _check(self, arrays: Arrays, counts: tuple[int, ...], bucket: tuple[int, ...]) -> None:
        told, unit = f"The input's {' x '.join(self._axes)} is {bucket_name(counts)}", self.settings.length_unit
        if any(count % unit for count in counts):
            raise KilnError(f"{told}, and the model takes multiples of {unit}. Cut or pad it.")
        if counts != bucket and not self.settings.pads:
            raise KilnError(
                f"{told}. Padding would change the model's output, so this release takes only "
                f"{some(map(bucket_name, self.functions.buckets), 9)}. Resize it, or add a bucket."
            )
        for name, values in arrays.items():
            if "float" not in self._types[name].dtype and (values != values.astype(self._types[name].dtype)).any():
                raise KilnError(f"The input {name} has values that are no {self._types[name].dtype}. Convert it.")

    @property
    def _takes_batches(self) -> bool:
        return all(self._types[name].shape[0] < 0 for name, shape in self._shapes.items() if shape[0] == BATCH)

    def _call(self, arrays: Arrays, real: dict[str, int], whole: dict[str, int], junk: bool) -> dict[str, np.ndarray]:
        inputs = dict(arrays) | {name: mask_for(self.settings.inputs[name], real, whole) for name in self._masks}
        for name, shape in self._shapes.items():
            for index, axis in ((index, str(axis)) for index, axis in enumerate(shape) if axis in whole):
                inputs[name] = padded(inputs[name], whole[axis], index, junk=junk)
        outputs, kept = self.functions.call(list(whole.values()), inputs), {}
        for name, growths in self.settings.outputs.items():
            values = outputs[name]
            for growth in (each for each in growths if real[each.along] < whole[each.along]):
                if (size := growth.at(real[growth.along])) < 1:
                    raise KilnError(
                        f"A {growth.along} of {real[growth.along]} is too short to give any {name}. Use a longer input."
                    )
                values = values.take(range(size), growth.axis)
            kept[name] = values.astype(np.float32) if values.dtype.kind == "f" else values
        return kept
