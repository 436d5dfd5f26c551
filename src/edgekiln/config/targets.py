"""A graph's settings for each target, and for quantization."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from edgekiln.config.section import Section

USUAL_LENGTH = 512  # Of a dynamic length, unless a setting or a sample asks for more.
# The first IR version that has each opset.
_IR_VERSIONS = {13: 7, 14: 7, 15: 8, 16: 8, 17: 8, 18: 8, 19: 9, 20: 9, 21: 10, 22: 10, 23: 11}
ComputeUnits = Literal["all", "cpu_only", "cpu_and_gpu", "cpu_and_ne"]


class CoreML(Section):
    route: Literal["link", "plain"] = "link"
    """link: convert once and bind the weights. plain: run the converter on every bucket."""
    shapes: Literal["functions", "enumerated"] = "functions"
    """enumerated: one function, `main`, that takes token ids in any bucket's shape. It is converted for each build."""
    fp32_modules: list[str] = []
    """Modules that an fp16 package computes in fp32, besides those that outgrow fp16. `*` and `?` are wildcards."""
    minimum_os: Literal["iOS18", "macOS15", "iOS26", "macOS26"] = "iOS18"
    """Oldest system that must load the package."""
    compute_units: ComputeUnits = "all"
    """Where Apple's runtime may run the package, on a Mac."""

    @field_validator("minimum_os", mode="before")
    @classmethod
    def _has_functions(cls, value: Any) -> Any:
        if re.fullmatch(r"iOS ?1[0-7]|macOS ?1[0-4]", str(value)):
            raise ValueError(f"{value} cannot load a package with named functions. Use iOS18 or macOS15.")
        return value


class Onnx(Section):
    opset: Annotated[int, Field(ge=min(_IR_VERSIONS), le=max(_IR_VERSIONS))] = 18
    """The operator set. 18 loads in onnxruntime 1.14 and later."""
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


class ExecuTorch(Section):
    backend: Literal["xnnpack", "portable", "coreml", "vulkan"] = "xnnpack"
    """The delegate. `portable` is none. One that this machine's runtime lacks builds, but does not pass."""


class Quantization(Section):
    method: Literal["search", "plain"] = "search"
    """search: treat each layer as the gate requires. plain: the target's usual recipe on every layer."""
    margin: Annotated[float, Field(gt=0, le=1)] = 0.75
    """The share of each gate's allowed error that the search may use on the calibration samples."""
    pin: str | None = None
    """A copy of an earlier search's decisions, used as it is."""
    start_from: str | None = None
    """Such a copy, which is tried first and kept if it still meets the gate."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"method": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if sum(map(bool, (self.method == "plain", self.pin, self.start_from))) > 1:
            raise ValueError("`method: plain`, `pin` and `start_from` exclude each other. Keep one.")
        return self
