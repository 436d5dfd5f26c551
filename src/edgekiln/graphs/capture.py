"""Runs a model once and records its operators.

Whatever depends on neither inputs nor weights is simply computed, which turns positions, rotary
tables and attention bands into constants of the length. This takes a tenth of torch.export's time.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from edgekiln.graphs.canonical import DECOMPOSITIONS, PLACEMENT, SHAPE_ONLY, canonical
from edgekiln.graphs.graph import DType, Graph, Node, Ref, Type, leaves, map_leaves
from edgekiln.graphs.masks import finite
from edgekiln.graphs.modules import running_module
from edgekiln.graphs.part import MASK, Part
from edgekiln.graphs.randomness import calling_line, is_random, random_error


class Unsupported(Exception):
    """The model does something that a static graph cannot; the message names the op and module."""


def capture(model: nn.Module, part: Part) -> Graph:
    torch.backends.mha.set_fastpath_enabled(False)  # One opaque op, with its masks hidden inside.
    # In inference mode, linear, layer_norm and matmul arrive whole instead of decomposed.
    with torch.inference_mode(), running_module(model) as module:
        recorder = _Recorder(model, part, module)
        with recorder:
            outputs = part.forward(**part.inputs)
        recorder.graph.outputs = {name: recorder.reference(value).name for name, value in outputs.items()}
    return recorder.graph.tidied()


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module, part: Part, module: Callable[[], str]) -> None:
        super().__init__()
        self.graph = Graph(inputs=list(part.inputs))
        self._model, self._module = type(model).__name__, module
        self._known = WeakIdKeyDictionary()  # A tensor, to its name and its storage's write count at the time.
        self._writes: Counter[int] = Counter()
        self._last_traced_write: Counter[int] = Counter()
        # Equal computations share a name. Going by values would make the structure depend on the length.
        self._names: dict[str, list[str]] = {}
        self._traced: set[str] = set()  # Depend on an input or a weight.
        self._numeric: set[str] = set()  # Depend on more than the mask.
        for name, tensor in part.inputs.items():
            self._trace(tensor, name, numeric=name not in (MASK, part.mask))
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor not in self._known:
                self._trace(tensor, f"weight:{name}", numeric=True)
                self.graph.weights[f"weight:{name}"] = name

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = func.__name__, kwargs or {}
        if is_random(func, args, kwargs):
            raise random_error(self._model, func, calling_line())
        tensors = [leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        names = [self._name(tensor, op) for tensor in tensors]
        traced = not self._traced.isdisjoint(names) and op.partition(".")[0] not in SHAPE_ONLY
        if traced and op in DECOMPOSITIONS:
            with self:
                result = DECOMPOSITIONS[op](*args, **kwargs)
            if result is not NotImplemented:
                return result
        # Taken before the op runs, as it may overwrite an argument.
        recorded = map_leaves(self._argument, [args, kwargs]) if traced else None
        result = func(*args, **kwargs)
        if func._schema.is_mutable:
            storage = _storage(kwargs.get("out", args[0]))
            self._writes[storage] += 1
            if traced:
                self._last_traced_write[storage] = self._writes[storage]
        results = [leaf for leaf in leaves(result) if isinstance(leaf, torch.Tensor)]
        if recorded is None:
            others = [leaf for leaf in leaves([args, kwargs]) if not isinstance(leaf, torch.Tensor)]
            for tensor, name in zip(results, self._intern([op, names, others], len(results)), strict=True):
                self._bind(tensor, name)
        elif results:
            self._record(func, recorded[0], recorded[1], results)
        elif not (isinstance(result, bool | None) and self._numeric.isdisjoint(names)):
            # A test on the mask alone only picks between ways to apply it; the example takes the padded one.
            raise Unsupported(f"{self._place(op)} reads a tensor's value in Python, which would be baked in")
        return result

    def reference(self, tensor: torch.Tensor) -> Ref:
        name = self._name(tensor, "output")
        if name in self._traced:
            return Ref(name)
        # Constants that were made alike share a name, but either may have been written to since, even through numpy.
        values = finite(tensor.numpy().copy())
        while not _identical(self.graph.tables.setdefault(name, values), values):
            name += "'"
        self.graph.types[name] = _type(tensor)
        return Ref(name)

    def _record(self, func: Any, args: list[Any], kwargs: dict[str, Any], results: list[torch.Tensor]) -> None:
        kwargs = {key: value for key, value in kwargs.items() if key not in PLACEMENT}
        spelt = canonical(func.__name__, args, kwargs, _type(results[0]), self.graph.types)
        if isinstance(spelt, Ref):
            self._bind(results[0], spelt.name)
            return
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unsupported(f"{self._place(func.__name__)} is random")
        node = Node(*spelt, self._intern(spelt, len(results)), self._module())
        if node.outputs[0] not in self._traced:
            self.graph.nodes.append(node)
        for tensor, name in zip(results, node.outputs, strict=True):
            self._trace(tensor, name, numeric=not self._numeric.isdisjoint(node.inputs))

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self.reference(leaf)
        if isinstance(leaf, torch.dtype):
            return DType(str(leaf).removeprefix("torch."))
        return finite(leaf) if isinstance(leaf, float) else leaf

    def _name(self, tensor: torch.Tensor, op: str) -> str:
        if tensor not in self._known:
            self._bind(tensor, self._intern(["leaf", len(self._names)], 1)[0])
        name, writes = self._known[tensor]
        storage = _storage(tensor)
        if writes != self._writes[storage]:
            # It was written through another view. A constant's new values are all we need; a traced one's are lost.
            if self._last_traced_write[storage] > writes or name in self._traced:
                raise Unsupported(f"{self._place(op)} reads a tensor that was changed in place through a slice")
            name = self._intern(["written", len(self._names)], 1)[0]
            self._bind(tensor, name)
        return name

    def _intern(self, computation: Any, count: int) -> list[str]:
        serial = len(self._names)
        return self._names.setdefault(repr(computation), [f"n{serial}_{index}" for index in range(count)])

    def _bind(self, tensor: torch.Tensor, name: str) -> None:
        self._known[tensor] = (name, self._writes[_storage(tensor)])

    def _trace(self, tensor: torch.Tensor, name: str, *, numeric: bool) -> None:
        self._bind(tensor, name)
        self.graph.types[name] = _type(tensor)
        self._traced.add(name)
        if numeric:
            self._numeric.add(name)

    def _place(self, op: str) -> str:
        return Node(op, [], {}, [], self._module()).place


def _type(tensor: torch.Tensor) -> Type:
    return Type(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def _identical(one: np.ndarray, other: np.ndarray) -> bool:
    return one is other or (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
