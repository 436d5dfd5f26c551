"""Defines the keys under a graph's `onnx`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from edgekiln.config.section import Section

# The first IR version that has each opset.
_IR_VERSIONS = {13: 7, 14: 7, 15: 8, 16: 8, 17: 8, 18: 8, 19: 9, 20: 9, 21: 10, 22: 10, 23: 11}


class Onnx(Section):
    opset: Annotated[int, Field(ge=min(_IR_VERSIONS), le=max(_IR_VERSIONS))] = 18
    """The operator set. A release's manifest names the oldest onnxruntime that loads the file."""
    ir_version: Annotated[int, Field(le=max(_IR_VERSIONS.values()))] | None = None
    """The file format's version. Default: the oldest that has the opset."""
    external_data: bool = False
    """Keep the weights in a second file even below 2 GB."""
    metadata: dict[str, str] = {}
    """More keys for the file's metadata."""

    @property
    def ir(self) -> int:
        return _IR_VERSIONS[self.opset] if self.ir_version is None else self.ir_version

    @model_validator(mode="after")
    def _ir_has_opset(self) -> Self:
        if self.ir < _IR_VERSIONS[self.opset]:
            older = [opset for opset, version in _IR_VERSIONS.items() if version <= self.ir]
            fix = f"Set `opset: {max(older)}`, or raise" if older else "Raise"
            raise ValueError(f"opset {self.opset} needs IR version {_IR_VERSIONS[self.opset]}. {fix} `ir_version`.")
        return self
