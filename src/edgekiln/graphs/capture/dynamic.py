"""Captures one graph for all lengths, as a torch.export program without weights."""

import io
import re
import zipfile
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

import torch
from pydantic import BaseModel
from torch import fx, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from edgekiln.compat.torch import recurrent_layers_of_any_length
from edgekiln.documents import Document
from edgekiln.errors import KilnError, first_line
from edgekiln.graphs import cached_attention  # noqa: F401  A saved graph may name its operator.
from edgekiln.graphs.capture.guards import Answered, Site
from edgekiln.graphs.capture.randomness import is_random, random_error
from edgekiln.graphs.capture.recorder import checks_of
from edgekiln.graphs.part import Part
from edgekiln.graphs.refusals import Unsupported, raising_line
from edgekiln.weights.modules import state, ties

_INTERFACE = "edgekiln.json"
_PREFIX = "model."


class Input(BaseModel):
    dtype: str
    example: list[int]  # A shape that the model takes.
    axes: list[str]


class Interface(Document):
    inputs: dict[str, Input]
    outputs: list[str]
    weights: dict[str, str]  # The program's name for a tensor, to the model's. Tied tensors have the same.
    uses: list[tuple[str, str]] = []  # Each operator that reads a weight, with that weight.
    metadata: dict[str, str]
    max_length: int | None  # The model's own limit.


def export(model: nn.Module, part: Part, max_length: int | None, path: Path) -> None:
    torch.backends.mha.set_fastpath_enabled(False)  # One opaque op, which no target has.
    names: list[str] = []

    class Whole(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model.eval().requires_grad_(False)

        def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            outputs = part.forward(**dict(zip(part.inputs, inputs, strict=True)))
            names[:] = outputs
            return tuple(outputs.values())

    shapes = tuple({i: Dim.DYNAMIC for i, axis in enumerate(part.axes.get(name, ())) if axis} for name in part.inputs)

    def exported(answers: Mapping[Site, int]) -> ExportedProgram:
        with recurrent_layers_of_any_length(), Answered(answers) if answers else nullcontext():
            return torch.export.export(Whole(), tuple(part.inputs.values()), dynamic_shapes=(shapes,))

    try:
        try:
            program = exported({})
        except GuardOnDataDependentSymNode:
            program = exported(checks_of(model, part))
    except Unsupported as error:
        raise error.naming(type(model).__name__) from error
    except Exception as error:  # torch.export has a dozen error classes, and the model may raise its own.
        raise KilnError(
            f"{raising_line(error)}{type(model).__name__} cannot become a graph of dynamic length ({_cause(error)}). "
            "Its forward pass must not turn a length or a tensor's value into a Python number, or branch on a value."
        ) from error
    for node in program.graph.nodes:
        if is_random(node.target, node.args, node.kwargs):
            file, line = [("", "?"), *re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace", ""))][-1]
            raise random_error(type(model).__name__, node.target, f"{Path(file).name}, line {line}")
    _drop_value_checks(program)
    _drop_idle(program)
    tensors = state(model)
    tied = ties(tensors)
    inputs = {
        name: Input(
            dtype=str(x.dtype).removeprefix("torch."), example=list(x.shape), axes=list(part.axes.get(name, ()))
        )
        for name, x in part.inputs.items()
    }
    weights = {f"{_PREFIX}{name}": tied.get(name, name) for name in tensors}
    signature = program.graph_signature
    held = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    uses = [
        (getattr(user.target, "__name__", ""), weights[held[node.name]])
        for node in program.graph.find_nodes(op="placeholder")
        for user in node.users
        if held.get(node.name) in weights
    ]
    interface = Interface(
        uses=uses, inputs=inputs, outputs=names, weights=weights, metadata=dict(part.metadata), max_length=max_length
    )
    _save(program, interface, path)


def load(path: Path) -> tuple[ExportedProgram, Interface]:
    """The program's weights are allocated but never written, so they take no memory."""
    extra = {_INTERFACE: ""}
    program = torch.export.load(path, extra_files=extra)
    _replace_weights(program, "cpu")
    return program, Interface.model_validate_json(extra[_INTERFACE])


def interface_of(path: Path) -> Interface:
    """Reads a saved program's inputs and outputs without loading the program, which takes seconds."""
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith(f"/{_INTERFACE}"))
        return Interface.model_validate_json(archive.read(name))


def _drop_value_checks(program: ExportedProgram) -> None:
    """Removes each number that is read from a tensor only to be asserted. A second trace may fail on it."""
    only_checked: set[fx.Node] = set()
    for node in reversed(program.graph.nodes):
        if node.target is torch.ops.aten._assert_scalar.default or (node.users and only_checked.issuperset(node.users)):
            only_checked.add(node)
    doomed = only_checked.intersection(program.graph.find_nodes(op="call_function", target=torch.ops.aten.item.default))
    for node in program.graph.nodes:
        if not doomed.isdisjoint(node.all_input_nodes):
            doomed.add(node)
    for node in reversed(program.graph.nodes):
        if node in doomed:
            program.graph.erase_node(node)


def _drop_idle(program: ExportedProgram) -> None:
    """Checks of dtypes, and the casts and dropouts that change nothing, are a quarter of all that is traced later."""
    aten = torch.ops.aten
    for node in list(program.graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
        elif node.target in (aten.to.dtype, aten.dropout.default) and len(node.args) <= 3 and not node.kwargs:
            given = node.args[0]
            same = node.args[1] == given.meta["val"].dtype if node.target is aten.to.dtype else not node.args[2]
            if same and all(user.op != "output" for user in node.users):
                node.replace_all_uses_with(given)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()


def _save(program: ExportedProgram, interface: Interface, path: Path) -> None:
    _replace_weights(program, "meta")
    program.example_inputs = None  # They would be stored as a pickle.
    for module in program.graph_module.modules():
        for node in module.graph.nodes:  # These hold paths of the machine and addresses in memory.
            for key in ("stack_trace", "from_node"):
                node.meta.pop(key, None)
    buffer = io.BytesIO()  # The archive's folder is named after the file.
    torch.export.save(program, buffer, extra_files={_INTERFACE: interface.model_dump_json()})
    path.write_bytes(buffer.getvalue())


def _replace_weights(program: ExportedProgram, device: str) -> None:
    for name, tensor in program.state_dict.items():
        empty = torch.empty_like(tensor, device=device)
        program.state_dict[name] = nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty


def _cause(error: Exception) -> str:
    return "it fixes the length or the batch size" if "specialized" in str(error) else first_line(error)
