"""Opens a checkpoint safely, and finds the model's tensors in it."""

import fnmatch
import pickle
import zipfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from edgekiln.errors import KilnError, first_line, nearest, some
from edgekiln.weights.checkpoints.conversion import convert
from edgekiln.weights.checkpoints.inert import Inert, inert
from edgekiln.weights.checkpoints.peek import peek
from edgekiln.weights.files import INDEX_SUFFIX, shard_of, unreadable
from edgekiln.weights.layout import Layout, Match, matches

Tensors = dict[str, torch.Tensor]

_CONVERTED = "converted.safetensors"
_USUAL_EXTRAS = ("argparse.Namespace", "pathlib.PosixPath", "pathlib.WindowsPath")
_OPT_IN = "Save a state_dict instead or, if you trust the file to run code, set `checkpoints.trust_pickle: true`."


@dataclass(frozen=True)
class Reading:
    key: str | None = None
    drop: Sequence[str] = ()
    trust_pickle: bool = False
    # A published model may carry heads that its class does not use, and leave a tensor to the class's default.
    is_published: bool = False


class Checkpoint:
    """A checkpoint whose tensors are known to be the model's. It holds none of them itself."""

    def __init__(self, path: Path, layout: Layout, reading: Reading) -> None:
        self.path, self._reading = path, reading
        self._converted: TemporaryDirectory[str] | None = None
        states = self._states()
        self.key = self._choose_state(states, layout)
        self.dropped = [name for name in states[self.key] if is_dropped(name, reading.drop)]
        tensors = {name: tensor for name, tensor in states[self.key].items() if name not in self.dropped}
        match = self._best_match(tensors, layout)
        if match.missing and (stock := match.variant.stock_class):
            self._converted = TemporaryDirectory()
            output = Path(self._converted.name, _CONVERTED)
            convert(tensors, match, stock, path, output, is_published=reading.is_published)
            tensors = self._tensors()
            match = self._best_match(tensors, layout)
        self._check_names(match)
        self.variant = match.variant
        self._saved_as = match.found | {name: name for name in match.extra if name not in match.found}
        self.types = {name: (t.dtype, list(t.shape)) for name, t in self._named(tensors).items()}
        self._check_shapes()

    def open(self) -> Tensors:
        """Opens the tensors under the model's names, tied ones once, and memory-mapped where the format allows."""
        return self._named(self._tensors())

    def differing_ties(self) -> set[str]:
        """Gives the tied names to which this checkpoint gives values of their own.

        Only transformers' models may have any.
        """
        tensors, differing = self._tensors(), set()
        for alias, first in self.variant.ties.items():
            one, other = (tensors.get(self._stand_in(name)) for name in (alias, first))
            if one is None or other is None or one.data_ptr() == other.data_ptr() or torch.equal(one, other):
                continue
            if alias not in self.variant.separable:
                raise KilnError(
                    f"{self.path}: {alias} and {first} differ, but the model ties them. "
                    "Untie them in the model, or `drop` one."
                )
            differing.add(alias)
        return differing

    def untie(self, aliases: Collection[str]) -> None:
        ties = self.variant.ties
        self._saved_as |= {name: self._stand_in(name) for alias in aliases for name in (alias, ties[alias])}
        self.types |= {alias: self.types[ties[alias]] for alias in aliases}
        self.variant = self.variant.model_copy(update={"ties": {a: ties[a] for a in ties if a not in aliases}})

    def _stand_in(self, name: str) -> str:
        """Gives the checkpoint's name for a tensor or, if it has none, for one that is tied to it."""
        ties = self.variant.ties
        first = ties.get(name, name)
        group = (name, first, *(alias for alias in ties if ties[alias] == first))
        return next((self._saved_as[each] for each in group if each in self._saved_as), "")

    def _named(self, tensors: Tensors) -> Tensors:
        ties = self.variant.ties
        return {ties.get(name, name): tensors[saved].detach() for name, saved in self._saved_as.items()}

    def _tensors(self) -> Tensors:
        return load(Path(self._converted.name, _CONVERTED)) if self._converted else self._states()[self.key]

    def _states(self) -> dict[str, Tensors]:
        if not self.path.name.endswith(INDEX_SUFFIX):
            return self._keyed(dict(_tensor_dicts(load(self.path, self._reading.trust_pickle))))
        index = shard_of(self.path)
        shards = {shard: load(shard, self._reading.trust_pickle) for shard in set(index.values())}
        for name, shard in index.items():
            if name not in shards[shard]:
                raise KilnError(f"{shard}: lacks {name}, which the index puts there. Copy the folder again.")
        return self._keyed({"": {name: shards[shard][name] for name, shard in index.items()}})

    def _keyed(self, states: dict[str, Tensors]) -> dict[str, Tensors]:
        """Gives what `key` selects: an entry, or else a prefix, as where one state dict holds a model and its EMA."""
        key = self._reading.key
        if not key:
            return states
        if inside := {name: state for name, state in states.items() if f"{name}.".startswith(f"{key}.")}:
            return inside
        for entry, state in states.items():
            prefix = f"{key.removeprefix(f'{entry}.')}."
            if chosen := {name: tensor for name, tensor in state.items() if name.startswith(prefix)}:
                return {key: chosen}
        hint = nearest(key, filter(None, states)) if any(states) else "It is a bare state dict: remove `key`."
        raise KilnError(f"{self.path}: has no weights under key '{key}'. {hint}")

    def _choose_state(self, states: dict[str, Tensors], layout: Layout) -> str:
        fitting = [name for name, tensors in states.items() if not tensors or matches(tensors, layout)]
        if not fitting and len(states) == 1 and layout.variants[0].stock_class:  # It may rename every tensor.
            return next(iter(states))
        if len(fitting) > 1:
            raise KilnError(
                f"{self.path}: holds weights under {' and '.join(map(repr, fitting))}. Choose with `checkpoints.key`."
            )
        if fitting and states[fitting[0]]:
            return fitting[0]
        if (classes := _classes_needed(self.path)) and not self._reading.trust_pickle:
            raise KilnError(f"{self.path}: its weights are inside objects of {some(classes)}. {_OPT_IN}")
        seen = some(name for tensors in states.values() for name in tensors) or "no tensors"
        raise KilnError(
            f"{self.path}: holds {seen}, but the model has {some(layout.variants[0].shapes, 2)}. "
            "Check that `source` names the model that was trained."
        )

    def _best_match(self, tensors: Tensors, layout: Layout) -> Match:
        lenient = self._reading.is_published

        def misfit(match: Match) -> tuple[int, ...]:
            resized = sum(list(tensors[saved].shape) != match.variant.shapes[n] for n, saved in match.found.items())
            return len(match.missing) + (0 if lenient else len(match.extra)), len(match.extra), resized

        return min(matches(tensors, layout), key=misfit, default=Match(layout.variants[0], {}, list(tensors)))

    def _check_names(self, match: Match) -> None:
        if match.missing:
            unknown = f", and has unknown {some(match.extra)}" if match.extra else ""
            raise KilnError(
                f"{self.path}: lacks {some(match.missing)}{unknown}. "
                "Check that `source` and `head` name the model that was trained, and that `drop` spares them."
            )
        if match.extra and not self._reading.is_published:
            raise KilnError(
                f"{self.path}: holds {some(match.extra)}, which the model does not have. "
                "Name them in `checkpoints.drop` or, if they are a second set of weights, choose one with `key`."
            )

    def _check_shapes(self) -> None:
        for name, (dtype, shape) in self.types.items():
            if shape != self.variant.shapes.get(name, shape):
                raise KilnError(
                    f"{self.path}: {name} is {shape}, but the model has {self.variant.shapes[name]}. "
                    "Check that `source`, `labels` and all checkpoints belong to one model."
                )
            is_parameter = name in self.variant.shapes and name not in self.variant.buffers
            if dtype.is_complex or (is_parameter and (dtype.itemsize < 2 or not dtype.is_floating_point)):
                raise KilnError(f"{self.path}: {name} is stored as {dtype}. Give the unquantized weights.")


def load(path: Path, trust_pickle: bool = False) -> Any:
    """Without the opt-in, every class that a pickle names is replaced by an inert one."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        stand_ins: list[Any] = [(inert(name), name) for name in {*_USUAL_EXTRAS, *_classes_needed(path)}]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, "cpu", weights_only=not trust_pickle, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        peek(path)  # Raises if it is no pickle at all.
        needs = some(_classes_needed(path)) or first_line(error.__context__ or error)
        raise KilnError(f"{path}: cannot be loaded safely, as it needs {needs}. {_OPT_IN}") from error
    except (ImportError, AttributeError) as error:
        raise KilnError(f"{path}: {first_line(error)}. Put the code that saved it on PYTHONPATH.") from error
    except (SafetensorError, RuntimeError, EOFError) as error:
        raise unreadable(path, first_line(error)) from error


def _classes_needed(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        return []
    try:
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    except pickle.UnpicklingError:  # A pickle protocol that torch's safe loader lacks; loading will say so.
        return []


def _tensor_dicts(content: Any, key: str = "", depth: int = 3) -> Iterator[tuple[str, Tensors]]:
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    if not isinstance(content, dict) or depth < 0:
        return
    if isinstance(content, Inert) and "_modules" in content:
        yield key, {}  # A pickled module, whose weights cannot be seen but may be the ones that are wanted.
        return
    if tensors := {str(name): value for name, value in content.items() if isinstance(value, torch.Tensor)}:
        yield key, tensors
    for name, value in content.items():
        if isinstance(name, str):
            yield from _tensor_dicts(value, f"{key}.{name}" if key else name, depth - 1)


def is_dropped(name: str, patterns: Sequence[str]) -> bool:
    """A pattern need not repeat the prefixes that wrappers add."""
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*") for pattern in patterns)
