"""Compiles the functions into context binaries, and writes for each the small ONNX file that loads it."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx

from edgekiln.errors import KilnError, first_line
from edgekiln.host.release.provenance import Provenance
from edgekiln.host.runner import Signature, TensorType
from edgekiln.targets.qnn.build.convert import whole
from edgekiln.targets.qnn.build.isolated import Session, compile_isolated
from edgekiln.targets.qnn.build.refusals import refusal, refused
from edgekiln.targets.qnn.build.writer import IR_VERSION, npu_type
from edgekiln.targets.qnn.context import DESCRIPTION, Description
from edgekiln.targets.qnn.planning.candidates import work_shares
from edgekiln.targets.qnn.provider import VERSION
from edgekiln.targets.qnn.rounding import Rounded
from edgekiln.targets.qnn.typed import Typed

_MOST_BYTES = 2**31 - 2**26  # A protobuf ends at 2 GB, and the graph needs some of that.


def compile_context(
    functions: Mapping[str, Typed],
    soc: str,
    weights: Provenance,
    artifact: Path,
    folder: Path,
    folder_name: str,
    share_weights: bool = False,
) -> None:
    """`folder_name` is what the `folder` will be called, beside the `artifact`."""
    names = list(functions)
    is_shared = share_weights and len(names) > 1
    folder.mkdir()
    for together in [names] if is_shared else [[name] for name in names]:
        binary = "shared.bin" if is_shared else f"{together[0]}.bin"
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _compile({name: functions[name] for name in together}, soc, Path(scratch))
            for name in together:
                place, path = (
                    (artifact, f"{folder_name}/{binary}") if name == names[0] else (folder / f"{name}.onnx", binary)
                )
                place.write_bytes(_wrapper(Path(scratch, f"{name}.onnx"), path))
            next(Path(scratch).glob("*.bin")).rename(folder / binary)
    longest = functions[names[-1]]
    Description(
        recipe=longest.plan.recipe,
        soc=soc,
        compiled_by=VERSION,
        functions={name: _signature(typed) for name, typed in functions.items()},
        work=work_shares(longest.function, longest.plan),
        shares_weights=is_shared,
        weights=weights,
    ).save(folder / DESCRIPTION)


def _compile(functions: Mapping[str, Typed], soc: str, folder: Path) -> None:
    """Writes one binary for all the `functions`, and for each the ONNX file that loads it."""
    for typed in functions.values():
        _check_size(typed)
    try:
        compile_isolated(list(_sessions(functions, folder)), soc)
    except KilnError:
        raise
    except Exception as error:  # Neither the writer's errors nor the compiler's name the operator.
        for typed in functions.values():
            if node := next(refused(typed.steps, typed.function.graph.types, soc), None):
                raise refusal(node, soc) from error
        raise KilnError(
            f"config.yaml: the NPU of {soc} takes each operator, but not the whole graph ({first_line(error)}). "
            "Try smaller `buckets`, or another recipe."
        ) from error


def _sessions(functions: Mapping[str, Typed], folder: Path) -> Iterator[Session]:
    for count, (name, typed) in enumerate(functions.items(), 1):
        config = {"ep.context_enable": "1", "ep.context_file_path": str(folder / f"{name}.onnx")}
        if len(functions) > 1:
            config |= {"ep.share_ep_contexts": "1", "ep.stop_share_ep_contexts": str(int(count == len(functions)))}
        yield whole(name, typed).SerializeToString(), config


def _check_size(typed: Typed) -> None:
    stored = (x for step in typed.steps for x in step.constants.values())
    size = sum((x.codes if isinstance(x, Rounded) else x).nbytes for x in stored)
    if size > _MOST_BYTES:
        fix = "Use w8a16." if typed.plan.recipe == "fp16" else "Use another target."
        raise KilnError(f"config.yaml: {size / 1e9:.1f} GB of weights are beyond qnn's limit of 2 GB. {fix}")


def _wrapper(path: Path, binary: str) -> bytes:
    model = onnx.load(path)
    model.ir_version = IR_VERSION  # Not the newest, which an app's onnxruntime may not read.
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "ep_cache_context":
            attribute.s = binary.encode()
    return model.SerializeToString(deterministic=True)


def _signature(typed: Typed) -> Signature:
    graph = typed.function.graph

    def kind(value: str) -> TensorType:
        return TensorType(dtype=npu_type(graph.types[value]).name, shape=list(graph.types[value].shape))

    inputs = {name: kind(name) for name in graph.inputs}
    return Signature(inputs=inputs, outputs={public: kind(value) for public, value in graph.outputs.items()})
