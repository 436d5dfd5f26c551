"""Runs a model once and records its operators.

Whatever depends on neither inputs nor weights is simply computed, which turns positions, rotary
tables and attention bands into constants of the length. This takes a tenth of torch.export's time.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from edgekiln.graphs.capture.canonical import PLACEMENT, SHAPE_ONLY, canonical
from edgekiln.graphs.capture.guards import FINITE_TESTS, Read, Site, current_site, is_raised_at
from edgekiln.graphs.capture.randomness import is_random, random_error
from edgekiln.graphs.decompositions import EVERYDAY, by_torch, decomposed, has_data_dependent_shape
from edgekiln.graphs.decompositions.complex_pairs import Pair, on_pairs
from edgekiln.graphs.decompositions.layers import MASKINGS
from edgekiln.graphs.graph import DType, Graph, Node, Ref, Type, leaves, map_leaves
from edgekiln.graphs.masks import finite
from edgekiln.graphs.modules import running_module
from edgekiln.graphs.part import IDS, MASK, Part
from edgekiln.graphs.refusals import Unsupported, calling_line
from edgekiln.graphs.views import View, out_of_place

Lie = tuple[int, int]  # Which read gets another answer than the true one, and that answer.
_USE_WHERE = "Compute both cases and choose with torch.where, or move that step into the host."


def capture(model: nn.Module, part: Part) -> Graph:
    return _checked(model, part).graph


def checks_of(model: nn.Module, part: Part) -> dict[Site, int]:
    """Gives the answer to each check that the model makes of its values."""
    return {read.site: read.answer for read in _checked(model, part).reads}


def _checked(model: nn.Module, part: Part) -> "_Recorder":
    recorder = _run(model, part)
    for index, read in enumerate(recorder.reads):
        if (refusal := read.refusal) is None:
            continue
        for answer in read.others:
            try:
                other = _run(model, part, lie=(index, answer))
            except Exception as error:  # It is the user's code.
                if is_raised_at(error, read.site):
                    continue
                raise refusal from None
            if len(other.reads) != len(recorder.reads) or not other.graph.equals(recorder.graph):
                raise refusal  # If they are equal, it only warns or logs.
    return recorder


def _run(model: nn.Module, part: Part, lie: Lie | None = None) -> "_Recorder":
    torch.backends.mha.set_fastpath_enabled(False)  # One opaque op, with its masks hidden inside.
    # In inference mode, linear, layer_norm and matmul arrive whole instead of decomposed.
    with torch.inference_mode(), running_module(model) as module:
        inputs = {name: example.clone() for name, example in part.inputs.items()}  # The model may write to them.
        recorder = _Recorder(model, inputs, part, module, lie)
        with recorder:
            outputs = part.forward(**inputs)
        recorder.graph.outputs = {name: recorder.reference(value).name for name, value in outputs.items()}
    recorder.graph = recorder.graph.tidied()
    return recorder


class _Recorder(TorchDispatchMode):
    """Values have names, and never change. A tensor is bound to the name of what it holds now."""

    def __init__(
        self,
        model: nn.Module,
        inputs: dict[str, Tensor],
        part: Part,
        module: Callable[[], str],
        lie: Lie | None,
    ) -> None:
        super().__init__()
        self.graph, self.reads = Graph(inputs=list(inputs)), list[Read]()
        self._model, self._module, self._lie = type(model).__name__, module, lie
        self._known = WeakIdKeyDictionary()  # A tensor, to its name and its storage's write count at the time.
        self._views = WeakIdKeyDictionary()
        self._writes: Counter[int] = Counter()
        self._last_traced_write: Counter[int] = Counter()
        # Equal computations share a name. Going by values would make the structure depend on the length.
        self._names: dict[str, list[str]] = {}
        self._pairs: dict[str, Pair] = {}  # For the complex values.
        self._decomposing: list[Any] = []
        self._traced: set[str] = set()  # Depend on an input or a weight.
        self._live = set(inputs)  # Depend on an input.
        self._numeric: set[str] = set()  # Depend on more than the mask.
        self._measured: set[str] = set()  # Depend on more than the mask and whether numbers are finite.
        weights = {f"weight:{name}": tensor for name, tensor in model.state_dict(keep_vars=True).items()}
        for name, tensor in (inputs | weights).items():
            if tensor not in self._known:
                self._trace(tensor, name)
                self.graph.weights |= {name: name.removeprefix("weight:")} if name in weights else {}
        self._numeric |= self._traced - {MASK, *part.masks}
        self._finds_padding = [Ref(IDS), part.tokens.pad_id] if part.tokens else None
        self._measured |= self._numeric

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = func.__name__, kwargs or {}
        if is_random(func, args, kwargs):
            raise random_error(self._model, func, calling_line())
        names = [self._name(tensor, op) for tensor in _tensors([args, kwargs])]
        writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        if self._traced.isdisjoint(names) or op.partition(".")[0] in SHAPE_ONLY:
            result = self._constant(func, args, kwargs, names)
            if writes:
                self._writes[_storage(_tensors(kwargs.get("out", args))[0])] += 1
        elif writes:
            return self._write(func, args, kwargs)
        else:
            result = self._compute(func, args, kwargs, names)
        for index, tensor in enumerate(_tensors(result) if args and isinstance(args[0], Tensor) else ()):
            if tensor is not args[0] and tensor.numel() and _storage(tensor) == _storage(args[0]):
                self._views.setdefault(tensor, View(args[0], args[0].shape, func, args[1:], kwargs, index))
        return result

    def reference(self, tensor: Tensor) -> Ref:
        name = self._name(tensor, "output")
        if tensor.is_complex():
            raise self._refusal("output", "is complex, which no target has", "Return torch.view_as_real of it.")
        if name in self._traced:
            return Ref(name)
        # Constants that were made alike share a name, but either may have been written to since, even through numpy.
        values = finite(tensor.numpy().copy())
        while not _identical(self.graph.tables.setdefault(name, values), values):
            name += "'"
        self.graph.types[name] = _type(tensor)
        return Ref(name)

    def _constant(self, func: Any, args: Any, kwargs: Any, names: list[str]) -> Any:
        result = func(*args, **kwargs)
        others = [leaf for leaf in leaves([args, kwargs]) if not isinstance(leaf, Tensor)]
        results = _tensors(result)
        for tensor, name in zip(results, self._intern([func.__name__, names, others], len(results)), strict=True):
            self._bind(tensor, name)
        return result

    def _compute(self, func: Any, args: Any, kwargs: Any, names: list[str]) -> Any:
        op = func.__name__
        if has_data_dependent_shape(func, args, lambda index: self._name(index, op) in self._live):
            fix = "Keep the shape: multiply by the mask, or use torch.where or topk."
            raise self._refusal(op, "gives a shape that depends on values", fix)
        is_real = not any(tensor.is_complex() for tensor in _tensors([args, kwargs]))
        # An op such as unsqueeze_ changes its argument's shape, which is still to be recorded.
        result = func(*map_leaves(_own_shape, args), **kwargs) if func._schema.is_mutable else func(*args, **kwargs)
        if not (results := _tensors(result)):
            return result if result is None else self._read(op, result, names)
        if not is_real or results[0].is_complex():
            self._adopt(results, self._in_pairs(func, args, kwargs, result), op)
        elif (found := self._rewritten(func, args, kwargs, names)) is not NotImplemented:
            self._adopt(results, found, op)
        else:
            self._record(func, map_leaves(self._argument, args), map_leaves(self._argument, kwargs), results)
        if func._schema.is_mutable:
            self._bind(func(*args, **kwargs), self._name(result, op))
            return args[0]
        return result

    def _rewritten(self, func: Any, args: Any, kwargs: Any, names: list[str]) -> Any:
        op = func.__name__
        if op in MASKINGS:
            # Arithmetic would let a NaN through, and a mask that comes from values is often there to stop one.
            x = args[0 if op.startswith("masked") else 1]
            if self._numeric.isdisjoint(self._name(each, op) for each in _tensors(args) if each is not x):
                with self:
                    return MASKINGS[op](*args, **kwargs)
        # What depends on weights alone is computed by torch, when they are linked.
        if (
            self._live.isdisjoint(names)
            or func._schema.is_mutable
            or (func in self._decomposing and func.namespace != "prims")
        ):
            return NotImplemented
        self._decomposing.append(func)
        try:
            with self:
                return decomposed(func, args, kwargs)
        finally:
            self._decomposing.pop()

    def _in_pairs(self, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        def halves(leaf: Any) -> Any:
            if not (isinstance(leaf, Tensor) and leaf.is_complex()):
                return leaf
            whole = leaf.resolve_conj()
            return self._pairs.get(self._name(leaf, func.__name__)) or Pair(whole.real.float(), whole.imag.float())

        paired = map_leaves(halves, args)
        with self:
            found = on_pairs(func, paired, kwargs, result)
            found = by_torch(func, args, kwargs) if found is NotImplemented else found
        if found is NotImplemented:
            raise self._refusal(func.__name__, "computes with complex numbers", "Use its .real and .imag instead.")
        return found

    def _adopt(self, results: list[Tensor], found: Any, op: str) -> None:
        """The model goes on with the op's own results, whose strides and aliasing it may count on."""
        for tensor, value in zip(results, (each for each in leaves(found) if each is not None), strict=True):
            if isinstance(value, Pair):
                halves = [self._name(half, op) for half in (value.real, value.imag)]
                name = self._intern(["pair", halves], 1)[0]
                self._pairs[name] = value
                self._trace(tensor, name)
                for reach in (self._live, self._numeric, self._measured):
                    reach.update([] if reach.isdisjoint(halves) else [name])
            else:
                with self:
                    value = value if value.dtype == tensor.dtype else value.to(tensor.dtype)
                self._bind(tensor, self._name(value, op))

    def _write(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        op, target = func.__name__, kwargs.get("out", args[0])
        if not isinstance(target, Tensor) or len(func._schema.returns) != 1:
            raise self._refusal(op, "writes to several tensors", "Use the form that returns its results.")
        with self:
            value = out_of_place(func)(*args, **{key: x for key, x in kwargs.items() if key != "out"})
            value = value if value.dtype == target.dtype else value.to(target.dtype)
            value = value.expand(target.shape) if value.shape != target.shape and "out" not in kwargs else value
        changed, tensor = [(target, self._name(value, op))], target
        while view := self._view_of(tensor, op):
            with self:
                tensor, value = view.parent, view.written(value)
            changed.append((tensor, self._name(value, op)))
        func(*args, **kwargs)
        self._writes[_storage(target)] += 1
        self._last_traced_write[_storage(target)] = self._writes[_storage(target)]
        for tensor, name in changed:
            self._bind(tensor, name)
        return target

    def _read(self, op: str, answer: Any, names: list[str]) -> Any:
        refusal = self._refusal(op, "reads a tensor's value in Python, which would be baked in", _USE_WHERE)
        of_mask = self._numeric.isdisjoint(names)
        # A test on the mask alone only picks between ways to apply it; the example takes the padded one.
        if of_mask and isinstance(answer, bool):
            return answer
        if not isinstance(answer, bool) and not (of_mask and isinstance(answer, int)) and not self._lie:
            raise refusal
        is_harmless = isinstance(answer, bool) and self._measured.isdisjoint(names)
        self.reads.append(Read(current_site(), answer, None if is_harmless else refusal))
        return self._lie[1] if self._lie and self._lie[0] == len(self.reads) - 1 else answer

    def _record(self, func: Any, args: list[Any], kwargs: dict[str, Any], results: list[Tensor]) -> None:
        kwargs = {key: value for key, value in kwargs.items() if key not in PLACEMENT}
        spelt = canonical(func.__name__, args, kwargs, _type(results[0]), self.graph.types)
        if isinstance(spelt, Ref):
            self._bind(results[0], spelt.name)
            return
        if torch.Tag.nondeterministic_seeded in func.tags or func.namespace != "aten":
            cause = "is random" if func.namespace == "aten" else "is a custom operator"
            raise self._refusal(func.__name__, cause, "Rewrite that step with torch's own, plain operators.")
        kind = spelt[0].partition(".")[0]
        line = "" if kind in EVERYDAY or kind in ("reshape", "to") else calling_line()
        node = Node(*spelt, self._intern(spelt, len(results)), self._module(), line)
        if node.outputs[0] not in self._traced:
            self.graph.nodes.append(node)
        for tensor, name in zip(results, node.outputs, strict=True):
            self._trace(tensor, name)
        is_mask = kind in ("eq", "ne") and node.args == self._finds_padding
        for reach in (
            self._live,
            *([] if is_mask else [self._numeric, set() if kind in FINITE_TESTS else self._measured]),
        ):
            if not reach.isdisjoint(node.inputs):
                reach.update(node.outputs)
        if kind in FINITE_TESTS:  # The weights are not filled in yet, and may be anything.
            results[0].fill_(FINITE_TESTS[kind])

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self.reference(leaf)
        if isinstance(leaf, torch.dtype):
            return DType(str(leaf).removeprefix("torch."))
        return finite(leaf) if isinstance(leaf, float) else leaf

    def _name(self, tensor: Tensor, op: str) -> str:
        if tensor not in self._known:
            self._bind(tensor, self._intern(["leaf", len(self._names)], 1)[0])
        name, writes = self._known[tensor]
        storage = _storage(tensor)
        if writes == self._writes[storage]:
            return name
        # It was written through another view. A constant's new values are all we need; a traced view is taken again.
        if self._last_traced_write[storage] <= writes and name not in self._traced:
            name = self._intern(["written", len(self._names)], 1)[0]
        elif view := self._view_of(tensor, op):
            with self:
                name = self._name(view.of(view.parent), op)
        else:
            raise self._refusal(op, "reads a tensor that was changed in place through another", "Change a clone of it.")
        self._bind(tensor, name)
        return name

    def _view_of(self, tensor: Tensor, op: str) -> View | None:
        view = self._views.get(tensor)
        if view and view.parent.shape != view.shape:
            raise self._refusal(op, "uses a view of a tensor that was reshaped in place", "Reshape out of place.")
        return view

    def _intern(self, computation: Any, count: int) -> list[str]:
        serial = len(self._names)
        return self._names.setdefault(repr(computation), [f"n{serial}_{index}" for index in range(count)])

    def _bind(self, tensor: Tensor, name: str) -> None:
        self._known[tensor] = (name, self._writes[_storage(tensor)])

    def _trace(self, tensor: Tensor, name: str) -> None:
        self._bind(tensor, name)
        self.graph.types[name] = _type(tensor)
        self._traced.add(name)

    def _refusal(self, op: str, cause: str, fix: str) -> Unsupported:
        return Unsupported(f"{Node(op, [], {}, [], self._module()).place} {cause}", fix, calling_line())


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def _own_shape(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def _type(tensor: torch.Tensor) -> Type:
    return Type(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def _identical(one: np.ndarray, other: np.ndarray) -> bool:
    return one is other or (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
