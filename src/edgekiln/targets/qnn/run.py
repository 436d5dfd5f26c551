"""Runs a saved context binary: on x86 in Qualcomm's simulator, and on a Snapdragon on its NPU (untested)."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from edgekiln.errors import KilnError, first_line
from edgekiln.host.release.provenance import Provenance
from edgekiln.host.runner import Arrays, Runner
from edgekiln.targets.qnn import provider
from edgekiln.targets.qnn.context import DESCRIPTION, Description, folder_of

_TYPES = {"a8": "8 bits", "a16": "16 bits", "fp16": "fp16"}


class ContextRunner(Runner):
    is_emulated = provider.IS_SIMULATED

    def __init__(self, path: Path) -> None:
        self._description = found = Description.load(folder_of(path) / DESCRIPTION)
        self.path, self.functions, self.server_options = path, found.functions, provider.server_options()
        how = "simulated by Qualcomm's x86 simulator" if self.is_emulated else "on the device"
        self.executed_by = f"the NPU of {found.soc}, {how} ({provider.VERSION})"
        self._sessions: dict[str, Any] = {}
        if self.is_emulated and found.shares_weights:  # It would crash.
            self.obstacle = "the simulator cannot load shared weights. Use a Snapdragon, or remove `qnn.share_weights`"

    def run(self, function: str, inputs: Arrays) -> Arrays:
        if self.obstacle:
            raise KilnError(f"{self.path}: {self.obstacle}.")
        session, signature = self._session(function), self.functions[function]
        # The file has no tensor without axes, and no input that nothing reads.
        given = {
            x.name: np.ascontiguousarray(inputs[x.name], signature.inputs[x.name].dtype) for x in session.get_inputs()
        }
        outputs = zip(signature.outputs.items(), session.run(list(signature.outputs), given), strict=True)
        return {name: values.reshape(kind.shape) for (name, kind), values in outputs}

    def provenance(self) -> Provenance:
        return self._description.weights

    def needs(self) -> Mapping[str, Any]:
        return self._description.model_dump(include={"soc", "compiled_by"}) | {
            "oldest_runtime": self._description.compiled_by
        }

    def remarks(self) -> list[str]:
        shares = ", ".join(f"{share:.0%} in {_TYPES[name]}" for name, share in self._description.work.items())
        return [f"every operator runs on the NPU, with its work {shares}"]

    def _session(self, function: str) -> Any:
        if function not in self._sessions:
            is_first = function == next(iter(self.functions))
            file = self.path if is_first else folder_of(self.path) / f"{function}.onnx"
            try:
                self._sessions[function] = provider.open_session(file, self._description.soc)
            except KilnError:
                raise
            except Exception as error:  # Its errors share no base class.
                raise KilnError(f"{file}: the NPU cannot load it ({first_line(error)}). Build it again.") from error
        return self._sessions[function]
