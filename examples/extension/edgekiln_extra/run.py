"""Runs the saved files, for parity and for `edgekiln.host.load`."""

from pathlib import Path

import torch

from edgekiln.host.runner import Arrays, Runner, Signature


class TorchScriptRunner(Runner):
    executed_by = "TorchScript"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.functions = {
            file.stem: Signature.model_validate_json(file.read_bytes()) for file in sorted(path.glob("*.json"))
        }
        self._modules = {name: torch.jit.load(path / f"{name}.pt") for name in self.functions}

    def run(self, function: str, inputs: Arrays) -> Arrays:
        signature = self.functions[function]
        outputs = self._modules[function](*(torch.tensor(inputs[name]) for name in signature.inputs))
        return {name: output.numpy() for name, output in zip(signature.outputs, outputs, strict=True)}
