"""Defines a graph's settings for quantization, which all targets share."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from edgekiln.config.section import Section


class Quantization(Section):
    method: Literal["search", "plain"] = "search"
    """search: treat each layer as the gate requires. plain: the target's usual recipe on every layer."""
    margin: Annotated[float, Field(gt=0, le=1)] = 0.75
    """The share of each gate's allowed error that the search may use on the calibration samples."""
    pin: str | None = None
    """A copy of an earlier search's decisions, used as it is."""
    start_from: str | None = None
    """Such a copy, which is kept if it still meets the gate or, in int4, is about as good as a fresh one."""
    reuse: bool = False
    """Always false: an earlier build's decisions are used only through `start_from` or `pin`."""
    budget_mb: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """For int4: the size of all weights. Default: that of 4.5 bits for each in a linear layer, and 8 in a table."""
    tokens: Annotated[int, Field(ge=64, le=1_000_000)] = 12_288
    """For int4: the tokens that rounding is fitted to. The model continues the calibration samples to get so many."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"method": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.reuse:
            raise ValueError("`reuse` would make a verdict depend on the last build. Use `start_from` in its place.")
        if sum(map(bool, (self.method == "plain", self.pin, self.start_from))) > 1:
            raise ValueError("`method: plain`, `pin` and `start_from` exclude each other. Keep one.")
        return self
