"""Converts lowered graphs with Apple's converter, and saves them as one asset."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import coreai_torch
import torch
from coreai.runtime import AIModelAssetMetadata

from edgekiln.errors import KilnError, first_line
from edgekiln.graphs.fx import as_fx
from edgekiln.graphs.graph import Graph, Node
from edgekiln.host.release.provenance import Provenance
from edgekiln.progress import progress
from edgekiln.targets.coreai.lowering import Lowered
from edgekiln.targets.coreai.repeatable import make_repeatable, seeded_names


def convert(functions: Mapping[str, Lowered], recipe: str, weights: Provenance, asset: Path) -> None:
    try:
        program = _program(
            {name: _exported(functions[name]) for name in progress(list(functions), "Exporting")}, functions
        )
    except Exception as error:  # The converter raises many kinds, and names no module.
        node = _first_refused(next(iter(functions.values())))
        cause = f"refuses {node.place}" if node else f"fails ({first_line(error)})"
        raise KilnError(f"config.yaml: Core AI's converter {cause}. Write that step with other operators.") from error
    metadata = AIModelAssetMetadata()
    metadata.set_custom("edgekiln.format_version", "1")
    metadata.set_custom("edgekiln.recipe", recipe)
    metadata.set_custom("edgekiln.weights", json.dumps(weights.model_dump(mode="json"), sort_keys=True))
    with tempfile.TemporaryDirectory(dir=asset.parent) as scratch:  # It insists on the suffix.
        program.save_asset(saved := Path(scratch, "model.aimodel"), metadata)
        shutil.move(saved, asset)
    make_repeatable(asset)


def _exported(function: Lowered) -> torch.export.ExportedProgram:
    types = [function.graph.types[name] for name in function.graph.inputs]
    examples = tuple(torch.zeros(kind.shape, dtype=getattr(torch, kind.dtype)) for kind in types)
    program = torch.export.export(as_fx(function.graph, function.constants), examples)
    return program.run_decompositions(coreai_torch.get_decomp_table())


def _program(programs: Mapping[str, torch.export.ExportedProgram], functions: Mapping[str, Lowered]) -> Any:
    # The other mode writes this machine's paths into the asset.
    converter = coreai_torch.TorchConverter(mode=coreai_torch.TorchConverter.Mode.RELEASE)
    for name, program in programs.items():
        graph = functions[name].graph
        converter.add_exported_program(
            program, input_names=graph.inputs, output_names=list(graph.outputs), entrypoint_name=name
        )
    with seeded_names():
        return converter.to_coreai()


def _first_refused(function: Lowered) -> Node | None:
    """One node of each operator is tried alone."""
    graph = function.graph
    for node in {node.op: node for node in reversed(graph.body())}.values():
        constants = {name: function.constants[name] for name in node.inputs if name in function.constants}
        inputs = [name for name in dict.fromkeys(node.inputs) if name not in constants]
        alone = Lowered(Graph(inputs, {f"{name}_out": name for name in node.outputs}, [node], graph.types), constants)
        try:
            _program({"main": _exported(alone)}, {"main": alone})
        except Exception:
            return node
    return None
