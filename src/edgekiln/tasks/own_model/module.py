"""Holds the half of OwnModel that needs no samples: its functions, and the files for its host."""

import inspect
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from edgekiln.buckets import Bucket, bucket_name, sizes_of
from edgekiln.errors import KilnError, first_line, some
from edgekiln.graphs.part import Part
from edgekiln.host.files import HOST_FILE, OWN_HOST
from edgekiln.host.tensors import BATCH, LENGTH, Growth, TensorFile, TensorHost, varying
from edgekiln.store.keys.code import users_imports
from edgekiln.store.keys.opened import depend_on
from edgekiln.tasks.own_model.growth import growths, ignores_padding
from edgekiln.tasks.own_model.inputs import Input, Mask
from edgekiln.tasks.own_model.outputs import flattened, name_of, named
from edgekiln.tasks.task import Task
from edgekiln.weights.tensor_file import Weights


class OwnModule(Task):
    inputs: Mapping[str, Input]
    outputs: Sequence[str] = ("output",)
    host: type[TensorHost] = TensorHost
    pads: bool | None = None  # Whether an input may be padded to a bucket. By default, see `takes_padding`.

    @property
    def varying_axes(self) -> int:
        return len(self._axes)

    @cached_property
    def takes_padding(self) -> bool:
        """Without a mask, a model of several varying axes is tried: most image models see their padding."""
        if self.pads is not None or self._masks or len(self._axes) == 1:
            return self.pads is not False
        return ignores_padding(self.build, self._run_on, self.length_unit * self.example_length, self.length_unit)

    def forward(self, model: nn.Module, /, **inputs: Tensor) -> Any:
        """Gives a tensor for each name in `outputs`, in order or by name."""
        by_name = inputs.keys() <= inspect.signature(model.forward).parameters.keys()
        return model(**inputs) if by_name else model(*inputs.values())

    def part(self, model: nn.Module, name: str, length: Bucket) -> Part:
        part = self._part(model, 1, self._sizes(length))
        for mask in (part.inputs[name] for name in part.masks if part.inputs[name].shape[-1] > 1):
            mask[..., -1] = 0  # A model may skip a mask of ones.
        return part

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        failures = []
        for count in (self.example_length, 11, 3):  # The model may have a table of positions, and no max_length().
            sizes = {axis: (count + 2 * index) * self.length_unit for index, axis in enumerate(self._axes)}
            try:
                self._shapes_at(model, sizes)
                return self._part(model, 2, sizes)
            except KilnError as error:
                failures.append(error)
        raise failures[0]

    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        folder.mkdir()
        outputs: dict[str, list[Growth]] = {name: [] for name in self._outputs}
        if self.sizes.padded_to and self._has_length and self.takes_padding:
            model, largest = self.build().eval(), self._sizes(self.sizes.padded_to)
            for axis, longest in largest.items():
                shapes_at = partial(self._shapes_along, model, largest, axis)
                for name, found in growths(shapes_at, longest, self.length_unit, axis).items():
                    outputs[name] += found
        shapes: dict[str, Any] = {name: list(given.shape) for name, given in self.inputs.items()}
        pads = not self.sizes.padded_to or self.takes_padding
        TensorFile(
            host="tensors",
            own_class=None if self.host is TensorHost else self._ship_host(folder),
            inputs=shapes,
            mask=next(iter(self._masks), None),
            outputs=outputs,
            length_unit=self.length_unit,
            more_masks=self._masks[1:],
            pads=pads,
        ).save(folder / HOST_FILE)

    def _ship_host(self, folder: Path) -> str:
        source, name = Path(inspect.getfile(self.host)), self.host.__name__
        if source == Path(inspect.getfile(type(self))):
            raise KilnError(f"{source.name}: its host's file is shipped. Move {name} into a file of its own.")
        if others := users_imports(source):
            raise KilnError(f"{source.name}: imports {some(others)}, but is shipped alone. Move what it needs into it.")
        depend_on(source)
        shutil.copyfile(source, folder / OWN_HOST)
        return name

    @property
    def _outputs(self) -> list[str]:
        return [self.outputs] if isinstance(self.outputs, str) else list(self.outputs)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int | str, ...]]:
        """Gives the shapes of the inputs that a sample has."""
        inputs = getattr(self, "inputs", None)
        if not isinstance(inputs, Mapping) or not inputs or not all(isinstance(x, Input) for x in inputs.values()):
            raise KilnError(f'{type(self).__name__}: has no usable `inputs`. Write them as {{"x": Input("batch", 3)}}.')
        names = [*inputs, *self._outputs]
        if wrong := [name for name in names if names.count(name) > 1 or not re.fullmatch(r"[A-Za-z]\w*", name, re.A)]:
            raise KilnError(
                f"{type(self).__name__}: cannot name a tensor '{wrong[0]}'. "
                "Give each input and output its own name, of letters, digits and _."
            )
        return {name: given.shape for name, given in inputs.items() if not isinstance(given, Mask)}

    @property
    def _masks(self) -> list[str]:
        given = self._shapes
        masks = [name for name in self.inputs if name not in given]
        if unknown := set(varying({name: self.inputs[name].shape for name in masks})) - set(self._axes):
            raise KilnError(f'{type(self).__name__}: no input has the axis "{min(unknown)}" of a Mask. Set its `axes`.')
        return masks

    @property
    def _has_length(self) -> bool:
        return bool(varying(self._shapes))

    @property
    def _axes(self) -> list[str]:
        return varying(self._shapes) or [LENGTH]

    def _sizes(self, bucket: Bucket) -> dict[str, int]:
        if len(sizes_of(bucket)) != len(self._axes):
            raise KilnError(
                f"config.yaml: the inputs of {type(self).__name__} vary in {some(self._axes, 9)}, but a bucket is "
                f"{bucket_name(bucket)}. Give each bucket as [{', '.join(self._axes)}]."
            )
        return dict(zip(self._axes, sizes_of(bucket), strict=True))

    def _part(self, model: nn.Module, rows: int, lengths: Mapping[str, int]) -> Part:
        sizes, examples, axes = {BATCH: rows, **lengths}, {}, {}
        masks = tuple(self._masks)
        for name, given in self.inputs.items():
            shape = [sizes[axis] if isinstance(axis, str) else axis for axis in given.shape]
            examples[name] = torch.ones(shape, dtype=given.dtype)
            axes[name] = tuple(axis if isinstance(axis, str) else "" for axis in given.shape)
        return Part(partial(self._named, model), examples, axes=axes, mask=masks)

    def _run_on(self, model: nn.Module, size: int, padding: int) -> dict[str, Tensor]:
        """Runs the model on made-up inputs, with zeros behind them."""
        part, generator = self._part(model, 1, dict.fromkeys(self._axes, size)), torch.Generator().manual_seed(0)
        inputs = {}
        for name, x in part.inputs.items():
            sides = [side for axis in part.axes[name][::-1] for side in (0, padding if axis in self._axes else 0)]
            inputs[name] = nn.functional.pad(
                torch.rand(x.shape, generator=generator) if x.is_floating_point() else x, sides
            )
        with self._blamed("forward", f"at length {size + padding}", "Check `inputs` and `example_length`."):
            return self._named(model, **inputs)

    def _shapes_at(self, model: nn.Module, sizes: Mapping[str, int]) -> dict[str, torch.Size]:
        inputs, where = self._part(model, 1, sizes).inputs, f"at length {bucket_name(list(sizes.values()))}"
        with torch.no_grad(), self._blamed("forward", where, "Check `inputs` and `example_length`."):
            return {name: x.shape for name, x in self._named(model, **inputs).items()}

    def _shapes_along(self, model: nn.Module, sizes: dict[str, int], axis: str, size: int) -> dict[str, torch.Size]:
        return self._shapes_at(model, sizes | {axis: size})

    @contextmanager
    def _blamed(self, method: str, where: str, fix: str) -> Iterator[None]:
        try:
            yield
        except KilnError:
            raise
        except Exception as error:  # It is the user's code.
            raise KilnError(f"{type(self).__name__}: {method}() fails {where} ({first_line(error)}). {fix}") from error

    def _named(self, model: nn.Module, /, **inputs: Tensor) -> dict[str, Tensor]:
        inputs |= {name: inputs[name].to(each.given_as) for name, each in self.inputs.items() if isinstance(each, Mask)}
        given, names = self.forward(model, **inputs), self._outputs
        if (found := named(given, names)) is None:
            raise KilnError(
                f"{type(self).__name__}: forward() must give a tensor for each of `outputs` ({some(names)}), and gives "
                f"{some([name_of(path) or 'one' for path, _ in flattened(given)], 9) or 'none'}. "
                "Name what it gives there, or override forward()."
            )
        return found
