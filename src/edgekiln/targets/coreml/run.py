"""Running a saved package: with Apple's runtime on a Mac, and emulated everywhere else."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import coremltools as ct
from coremltools.proto import FeatureTypes_pb2
from google.protobuf.message import DecodeError

from edgekiln.errors import KilnError, first_line
from edgekiln.host.runner import Arrays, Runner, Signature, TensorType
from edgekiln.targets.coreml.program import SPEC, parse


def open_package(path: Path, compute_units: str = "all") -> Runner:
    try:
        return AppleRunner(path, compute_units) if sys.platform == "darwin" else EmulatedRunner(path)
    except (OSError, DecodeError) as error:
        raise KilnError(f"{path}: is not a readable package ({first_line(error)}). Build it again.") from error


class EmulatedRunner(Runner):
    is_emulated = True

    def __init__(self, path: Path, *, flush_subnormals: bool = False) -> None:
        from edgekiln.targets.coreml.executor import Executor  # It needs torch, which a Mac's host does not.

        self.path, self._executor = path, Executor(path, flush_subnormals=flush_subnormals)
        self.functions = _signatures(self._executor.spec)
        self.executed_by = "edgekiln executor (emulated Core ML)"

    def run(self, function: str, inputs: Arrays) -> Arrays:
        return self._executor.run(_stored_name(self._executor.spec, function), inputs)

    def needs(self) -> Mapping[str, Any]:
        return _needs(self._executor.spec)

    def variants(self) -> Mapping[str, Runner]:
        outputs = [kind for signature in self.functions.values() for kind in signature.outputs.values()]
        if all(kind.dtype != "float16" for kind in outputs):
            return {}
        return {"subnormals_flushed": EmulatedRunner(self.path, flush_subnormals=True)}


class AppleRunner(Runner):
    """Untested on Apple hardware: the tests run it against a stand-in for MLModel."""

    def __init__(self, path: Path, compute_units: str) -> None:
        self.path, self._units = path, ct.ComputeUnit[compute_units.upper()]
        self._models: dict[str, Any] = {}
        self._spec = parse(path / SPEC)
        self.functions = _signatures(self._spec)
        self.executed_by = f"Apple Core ML runtime (compute units: {compute_units})"

    def run(self, function: str, inputs: Arrays) -> Arrays:
        function = _stored_name(self._spec, function)
        if function not in self._models:
            self._models[function] = ct.models.MLModel(
                str(self.path), function_name=function, compute_units=self._units
            )
        return self._models[function].predict(dict(inputs))

    def needs(self) -> Mapping[str, Any]:
        return _needs(self._spec)


def _stored_name(spec: Any, function: str) -> str:
    """To a host, enumerated shapes are buckets like any others."""
    return "main" if _enumerated(spec) else function


def _needs(spec: Any) -> dict[str, Any]:
    return {"function": "main", "enumerated_lengths": _enumerated(spec)} if _enumerated(spec) else {}


def _enumerated(spec: Any) -> list[int]:
    inputs = [function.input[0] for function in spec.description.functions[:1]]
    return [each.shape[1] for given in inputs for each in given.type.multiArrayType.enumeratedShapes.shapes]


def _signatures(spec: Any) -> dict[str, Signature]:
    def types(features: Any) -> dict[str, TensorType]:
        names = FeatureTypes_pb2.ArrayFeatureType.ArrayDataType
        arrays = {feature.name: feature.type.multiArrayType for feature in features}
        return {
            name: TensorType(dtype=names.Name(a.dataType).lower(), shape=list(a.shape)) for name, a in arrays.items()
        }

    stored = {f.name: Signature(inputs=types(f.input), outputs=types(f.output)) for f in spec.description.functions}

    def at(length: int) -> Signature:
        inputs = {name: TensorType(dtype=kind.dtype, shape=[1, length]) for name, kind in stored["main"].inputs.items()}
        return Signature(inputs=inputs, outputs=stored["main"].outputs)

    return {f"L{length}": at(length) for length in _enumerated(spec)} or stored
