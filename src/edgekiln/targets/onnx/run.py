"""Runs a saved ONNX file with onnxruntime."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when the library loads.

import onnxruntime

from edgekiln.errors import KilnError, first_line
from edgekiln.host.release.provenance import Provenance
from edgekiln.host.runner import DYNAMIC, Arrays, Observer, Runner, Signature, TensorType, threads
from edgekiln.targets.onnx.template import MAX_LENGTH, OLDEST_RUNTIME


class OnnxRunner(Runner):
    def __init__(self, path: Path) -> None:
        try:
            self._session = onnxruntime.InferenceSession(path, _options(), ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no base class.
            raise KilnError(f"{path}: onnxruntime cannot load it ({first_line(error)}). Build it again.") from error
        self.path, self.executed_by = path, f"onnxruntime {onnxruntime.__version__}"
        self.watched_by = self.executed_by
        self.metadata = self._session.get_modelmeta().custom_metadata_map
        inputs, outputs = _types(self._session.get_inputs()), _types(self._session.get_outputs())
        limit = int(self.metadata[MAX_LENGTH]) if MAX_LENGTH in self.metadata else None
        self.functions = {DYNAMIC: Signature(inputs=inputs, outputs=outputs, max_length=limit)}

    def run(self, function: str, inputs: Arrays) -> Arrays:
        return dict(zip(self.functions[function].outputs, self._session.run(None, dict(inputs)), strict=True))

    def provenance(self) -> Provenance:
        return Provenance.model_validate_json(self.metadata["edgekiln.weights"])

    def needs(self) -> Mapping[str, Any]:
        versions = {name: int(self.metadata[f"edgekiln.{name}"]) for name in ("opset", "ir_version")}
        return versions | {"oldest_runtime": self.metadata.get(OLDEST_RUNTIME)}

    def watch(self, function: str, inputs: Arrays, observe: Observer) -> None:
        from edgekiln.targets.onnx.watch import watch  # It needs onnx, which an app does not.

        watch(self.path, inputs, _options(), observe)


def _options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads()
    # Idle threads would spin, and slow whatever runs between two calls.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _types(values: list[Any]) -> dict[str, TensorType]:
    def kind(value: Any) -> TensorType:
        element = value.type.removeprefix("tensor(").removesuffix(")")
        shape = [size if isinstance(size, int) else -1 for size in value.shape]
        return TensorType(dtype={"float": "float32", "double": "float64"}.get(element, element), shape=shape)

    return {value.name: kind(value) for value in values}
