"""Defines the keys under a graph's `coreml`."""

import re
from typing import Any, Literal

from pydantic import field_validator

from edgekiln.config.section import Section

ComputeUnits = Literal["all", "cpu_only", "cpu_and_gpu", "cpu_and_ne"]


class CoreML(Section):
    route: Literal["link", "plain"] = "link"
    """link: convert once and bind the weights. plain: run the converter on every bucket."""
    shapes: Literal["functions", "enumerated"] = "functions"
    """enumerated: one function, `main`, that takes token ids in any bucket's shape. It is converted for each build."""
    fp32_modules: list[str] = []
    """Modules that an fp16 package computes in fp32, besides those that outgrow fp16. `*` and `?` are wildcards."""
    vendor_rounding: bool = True
    """In the fp16 recipe: rewrite for, and judge with, how Apple's Core AI rounds a linear layer's sums."""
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
