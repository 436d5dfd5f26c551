"""Lowers methods into one program. Equal weights are stored once."""

import operator
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name

from executorch.exir import EdgeCompileConfig, EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch import fx

from edgekiln.errors import KilnError, first_line
from edgekiln.host.release.provenance import Provenance
from edgekiln.targets.executorch.build.methods import Method
from edgekiln.targets.executorch.build.segments import stored_once
from edgekiln.targets.executorch.build.workarounds import fewer_passes
from edgekiln.targets.executorch.description import METHOD, Description, room_for

# By name, as each imports its own toolchain. Qualcomm's is left out: importing it downloads an SDK.
_PARTITIONERS = {
    "xnnpack": "executorch.backends.xnnpack.partition.xnnpack_partitioner:XnnpackPartitioner",
    "coreml": "executorch.backends.apple.coreml.partition:CoreMLPartitioner",
    "vulkan": "executorch.backends.vulkan.partitioner.vulkan_partitioner:VulkanPartitioner",
}


def lower(methods: Mapping[str, Method], backend: str, recipe: str, provenance: Provenance, path: Path) -> None:
    path.write_bytes(lowered(methods, backend, recipe, provenance, room_for(provenance), path.name)[0])


def lowered(
    methods: Mapping[str, Method], backend: str, recipe: str, provenance: Provenance, room: int, name: str
) -> tuple[bytes, Description]:
    """Gives the program, and its description. `name` is the file's, for an error."""
    constants = {key: value for method in methods.values() for key, value in method.constants.items()}
    unchecked = EdgeCompileConfig(_check_ir_validity=False)  # The check refuses the quantized operators.
    try:
        with fewer_passes():
            edge = to_edge_transform_and_lower(
                {name: method.program for name, method in methods.items()},
                partitioner=[resolve_name(_PARTITIONERS[backend])()] if backend in _PARTITIONERS else None,
                compile_config=unchecked,
            )
        programs = {name: edge.exported_program(name) for name in methods}
        graphs = [program.graph_module for program in programs.values()]
        delegates = [module for graph in graphs for _, module, _ in get_lowered_submodules(graph)]
        inside = sum(_operators(delegate.original_module.graph_module) for delegate in delegates)
        description = Description(
            recipe=recipe,
            functions={name: method.signature for name, method in methods.items()},
            backends=sorted({delegate.backend_id for delegate in delegates}),
            delegated_share=round(inside / max(inside + sum(map(_operators, graphs)) - len(delegates), 1), 4),
            weights=provenance,
        )
        program = EdgeProgramManager(
            programs, {METHOD: description.padded(room), **constants}, unchecked
        ).to_executorch()
    except Exception as error:  # Each backend has errors of its own.
        raise KilnError(
            f"{name}: ExecuTorch cannot lower the graph for {backend} ({first_line(error)}). "
            "Rewrite that step, or try another `executorch.backend`."
        ) from error
    return stored_once(program.buffer) if recipe == "int4" else program.buffer, description


def _operators(module: fx.GraphModule) -> int:
    return sum(node.op == "call_function" and node.target is not operator.getitem for node in module.graph.nodes)
