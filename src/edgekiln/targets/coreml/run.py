"""Runs a saved package: with Apple's runtime on a Mac, and emulated everywhere else."""

import copy
import platform
import shutil
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
from coremltools.models import compute_plan
from coremltools.proto import FeatureTypes_pb2
from google.protobuf.message import DecodeError

from edgekiln.errors import KilnError, first_line
from edgekiln.host.release.provenance import Provenance
from edgekiln.host.runner import Arrays, Observer, Review, Runner, Signature, TensorType
from edgekiln.targets.coreml.build.image_model import is_image_model, read_as_tensors
from edgekiln.targets.coreml.build.template import OBSTACLE, VENDOR_ROUNDING
from edgekiln.targets.coreml.neural_engine import review
from edgekiln.targets.coreml.program import SPEC, block_of, label_of, parse

_KEPT_CALLS = 16
_FIRST_MACOS = {9: 15, 10: 26}  # That loads each version of Core ML's specification.
_FIRST_IOS = {9: 18, 10: 26}
# The ways in which hardware may differ from the specification, each with its argument for `Executor.twin`.
_QUIRKS = {"subnormals_flushed": "flushes", "m1_overflows": "on_m1", "vendor_rounding": "rounds_as_vendors"}
_EMULATED = "edgekiln executor (emulated Core ML)"


def open_package(path: Path, compute_units: str = "all") -> Runner:
    try:
        return AppleRunner(path, compute_units) if loads_here(path) else EmulatedRunner(path)
    except (OSError, DecodeError) as error:
        raise KilnError(f"{path}: is not a readable package ({first_line(error)}). Build it again.") from error


def loads_here(path: Path) -> bool:
    """A Mac whose system is older than the package asks for emulates it, as any other machine does."""
    if sys.platform != "darwin":
        return False
    system = platform.mac_ver()[0].partition(".")[0]
    return not system or int(system) >= _FIRST_MACOS[max(parse(path / SPEC).specificationVersion, min(_FIRST_MACOS))]


class _PackageRunner(Runner):
    """Apple's runtime shows nothing of what is inside, so on a Mac too that comes from the executor."""

    watched_by = _EMULATED

    def __init__(self, path: Path, spec: Any) -> None:
        self.path, self._spec, self.functions = path, spec, _signatures(spec)

    def provenance(self) -> Provenance:
        return Provenance.model_validate_json(self._spec.description.metadata.userDefined["edgekiln.weights"])

    def needs(self) -> Mapping[str, Any]:
        version = max(self._spec.specificationVersion, min(_FIRST_MACOS))
        needs: dict[str, Any] = {"oldest_runtime": f"iOS {_FIRST_IOS[version]} or macOS {_FIRST_MACOS[version]}"}
        if is_image_model(self._spec):
            return needs | {"function": "main", "image_input": self._spec.description.input[0].name}
        lengths = _enumerated(self._spec)
        return needs | ({"function": "main", "enumerated_lengths": lengths} if lengths else {})

    def remarks(self) -> list[str]:
        obstacle = self._spec.description.metadata.userDefined.get(OBSTACLE)
        return [f"each checkpoint takes the plain converter route, because {obstacle}"] if obstacle else []

    def watch(self, function: str, inputs: Arrays, observe: Observer) -> None:
        EmulatedRunner(self.path).watch(function, inputs, observe)

    def unrounded(self) -> Runner | None:
        return EmulatedRunner(self.path, rounds=False) if self._is_narrow else None

    def review(self, peaks: Mapping[str, float]) -> Mapping[str, Review]:
        return review(self._spec, peaks)

    @property
    def _is_narrow(self) -> bool:
        kinds = (kind for each in self.functions.values() for kind in (*each.inputs.values(), *each.outputs.values()))
        return any(kind.dtype == "float16" for kind in kinds)


class EmulatedRunner(_PackageRunner):
    is_emulated, executed_by = True, _EMULATED
    _quirks: tuple[str, ...] = ()  # Those that this variant has.

    def __init__(self, path: Path, *, flush_subnormals: bool = False, rounds: bool = True) -> None:
        from edgekiln.targets.coreml.executor import Executor  # It needs torch, which a Mac's host does not.

        self._executor = Executor(path, flush_subnormals=flush_subnormals, rounds=rounds)
        super().__init__(path, self._executor.spec)

    def run(self, function: str, inputs: Arrays) -> Arrays:
        return self._executor.run(_stored_name(self._spec, function), inputs)

    def watch(self, function: str, inputs: Arrays, observe: Observer) -> None:
        function = _stored_name(self._spec, function)
        operations = block_of(self._spec.mlProgram.functions[function]).operations
        labels = {output.name: label_of(operation) or "" for operation in operations for output in operation.outputs}
        self._executor.run(function, inputs, lambda _, name, tensor: observe(labels[name], tensor.numpy()))

    def variants(self) -> Mapping[str, Runner]:
        if self._quirks:
            return {quirk: self._with([quirk]) for quirk in self._quirks}
        is_asked = VENDOR_ROUNDING in self._spec.description.metadata.userDefined
        quirks = [quirk for quirk in _QUIRKS if is_asked or quirk != "vendor_rounding"]
        return {"every_hardware_quirk": self._with(quirks)} if self._is_narrow else {}

    def _with(self, quirks: list[str]) -> "EmulatedRunner":
        variant = copy.copy(self)
        variant._quirks = tuple(quirks)
        variant._executor = self._executor.twin(**{_QUIRKS[quirk]: True for quirk in quirks})
        return variant


class AppleRunner(_PackageRunner):
    """Runs a package on Core ML. Untested on Apple hardware: the tests run it against a stand-in for MLModel."""

    def __init__(self, path: Path, compute_units: str) -> None:
        super().__init__(path, read_as_tensors(path))
        self._units = ct.ComputeUnit[compute_units.upper()]
        self._models: dict[str | None, Any] = {}
        self._recent: deque[object] = deque(maxlen=_KEPT_CALLS)
        self.executed_by = f"Apple Core ML runtime (compute units: {compute_units})"

    def run(self, function: str, inputs: Arrays) -> Arrays:
        # Core ML reads the arrays in place and lets go of them later, on a thread of its own. coremltools is reported
        # to crash if Python has freed one by then, and it makes temporary copies of fp16 arrays inside this dict.
        given = {name: np.ascontiguousarray(array) for name, array in inputs.items()}
        if is_image_model(self._spec):
            from PIL import Image

            pictures = {name: Image.fromarray(x[0].transpose(1, 2, 0).astype(np.uint8)) for name, x in given.items()}
            outputs = self._model(function).predict(pictures)
            return {name: outputs[name] for name in self.functions[function].outputs}
        self._recent.append((given, dict(given)))
        return self._model(function).predict(given)

    def variants(self) -> Mapping[str, Runner]:
        """This Mac is one device of many, so the ways in which others may compute are emulated here too."""
        return EmulatedRunner(self.path).variants() if self._is_narrow else {}

    def placement(self, function: str) -> dict[str, int]:
        """Counts the operators that the compute plan gives to each kind of device."""
        name = self._name_to_load(function)
        with tempfile.TemporaryDirectory() as folder:  # A plan covers only the default function, so that is changed.
            package, spec = shutil.copytree(self.path, Path(folder, self.path.name)), parse(self.path / SPEC)
            spec.description.defaultFunctionName = name or ""
            (package / SPEC).write_bytes(spec.SerializeToString())
            model = ct.models.MLModel(str(package), function_name=name, compute_units=self._units)
            plan = compute_plan.MLComputePlan.load_from_path(model.get_compiled_model_path(), self._units)
        planned = plan.model_structure.program.functions.get(name or "main")
        usages = map(plan.get_compute_device_usage_for_mlprogram_operation, planned.block.operations if planned else ())
        kinds = (type(usage.preferred_compute_device).__name__ for usage in usages if usage)
        return dict(Counter(kind.removeprefix("ML").removesuffix("ComputeDevice") for kind in kinds))

    def _model(self, function: str) -> Any:
        if (name := self._name_to_load(function)) not in self._models:
            self._models[name] = ct.models.MLModel(str(self.path), function_name=name, compute_units=self._units)
        return self._models[name]

    def _name_to_load(self, function: str) -> str | None:
        return None if is_image_model(self._spec) else _stored_name(self._spec, function)


def _stored_name(spec: Any, function: str) -> str:
    """To a host, enumerated shapes are buckets like any others."""
    return "main" if _enumerated(spec) else function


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
        return stored["main"].model_copy(update={"inputs": inputs}, deep=True)

    return {f"L{length}": at(length) for length in _enumerated(spec)} or stored
