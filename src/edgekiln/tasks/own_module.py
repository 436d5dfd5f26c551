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

from edgekiln.errors import KilnError, first_line, some
from edgekiln.graphs.part import Part
from edgekiln.host.files import HOST_FILE, OWN_HOST, Growth, TensorFile
from edgekiln.host.tensors import BATCH, LENGTH, TensorHost
from edgekiln.store.code import users_imports
from edgekiln.tasks.growth import growths
from edgekiln.tasks.inputs import Input, Mask
from edgekiln.tasks.task import Task
from edgekiln.weights.tensor_file import Weights


class OwnModule(Task):
    inputs: Mapping[str, Input]
    outputs: Sequence[str] = ("output",)
    host: type[TensorHost] = TensorHost

    def forward(self, model: nn.Module, /, **inputs: Tensor) -> Any:
        """A tensor for each name in `outputs`, in order or by name."""
        by_name = inputs.keys() <= inspect.signature(model.forward).parameters.keys()
        return model(**inputs) if by_name else model(*inputs.values())

    def part(self, model: nn.Module, name: str, length: int) -> Part:
        part = self._part(model, 1, length)
        if part.mask and length > 1:
            part.inputs[part.mask][:, -1] = 0  # A model may skip a mask of ones.
        return part

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        failures = []
        for count in (self.example_length, 11, 3):  # The model may have a table of positions, and no max_length().
            try:
                self._shapes_at(model, count * self.length_unit)
                return self._part(model, 2, count * self.length_unit)
            except KilnError as error:
                failures.append(error)
        raise failures[0]

    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        folder.mkdir()
        outputs: dict[str, list[Growth]] = {name: [] for name in self._outputs}
        if self.sizes.padded_to and self._has_length:
            outputs = growths(partial(self._shapes_at, self.build().eval()), self.sizes.padded_to, self.length_unit)
        shapes: dict[str, Any] = {name: list(given.shape) for name, given in self.inputs.items()}
        TensorFile(
            host="tensors",
            own_class=None if self.host is TensorHost else self._ship_host(folder),
            inputs=shapes,
            mask=self._mask,
            outputs=outputs,
            length_unit=self.length_unit,
        ).save(folder / HOST_FILE)

    def _ship_host(self, folder: Path) -> str:
        source, name = Path(inspect.getfile(self.host)), self.host.__name__
        if source == Path(inspect.getfile(type(self))):
            raise KilnError(f"{source.name}: its host's file is shipped. Move {name} into a file of its own.")
        if others := users_imports(source):
            raise KilnError(f"{source.name}: imports {some(others)}, but is shipped alone. Move what it needs into it.")
        shutil.copyfile(source, folder / OWN_HOST)
        return name

    @property
    def _outputs(self) -> list[str]:
        return [self.outputs] if isinstance(self.outputs, str) else list(self.outputs)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int | str, ...]]:
        """Of the inputs that a sample gives."""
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
            examples[name] = torch.ones(shape, dtype=given.dtype)
            axes[name] = tuple(axis if isinstance(axis, str) else "" for axis in given.shape)
        return Part(partial(self._named, model), examples, axes=axes, mask=mask, float_only=False)

    def _shapes_at(self, model: nn.Module, length: int) -> dict[str, torch.Size]:
        inputs = self._part(model, 1, length).inputs
        with torch.no_grad(), self._blamed("forward", f"at length {length}", "Check `inputs` and `example_length`."):
            return {name: x.shape for name, x in self._named(model, **inputs).items()}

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
        if isinstance(given, Mapping):
            given = [given[name] for name in names if name in given]
        found = list(given) if isinstance(given, list | tuple) else [given]
        if len(found) != len(names) or not all(isinstance(each, Tensor) for each in found):
            raise KilnError(
                f"{type(self).__name__}: forward() must give a tensor for each of `outputs` ({some(names)}). "
                "Name what it gives there, or override forward()."
            )
        return dict(zip(names, found, strict=True))
