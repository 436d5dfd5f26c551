"""Lists where an M1's Neural Engine is reported to overflow before fp16 ends.

The figures come from a public reverse-engineered guide and from coremltools' issues. None was measured by us.
"""

from collections.abc import Mapping
from typing import Any

from edgekiln.targets.coreml.program import Values

PRODUCTS = ("linear", "matmul", "conv", "conv_transpose")
MAX_PRODUCT = 32_768.0  # A product of this size or more becomes infinite.
MAX_SLICED = 4_094.0  # So does a larger value in a slice of the last axis that does not start at 0.
MAX_EXPONENT = 10.4  # Beyond it, softplus and logsumexp give 0.


SCALED = "_scaled"  # Ends the name of a result that has been brought within these limits.


def is_offset_slice(operation: Any, makers: Mapping[str, Any], rank: int) -> bool:
    """`makers` has the operator behind each value, and `rank` is that of the input."""

    def last(parameter: str) -> Any:
        maker = makers.get(operation.inputs[parameter].arguments[0].name) if parameter in operation.inputs else None
        return Values()(maker.attributes["val"]).ravel()[-1] if maker and maker.type == "const" else None

    if operation.type == "split":
        return last("axis") in (-1, rank - 1)
    return operation.type == "slice_by_index" and bool(last("begin")) and not last("begin_mask")
