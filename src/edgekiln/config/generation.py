"""Defines how a model that generates is prompted and stopped."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from edgekiln.config.section import Section

Ids = list[Annotated[int, Field(ge=0)]]


class Ban(Section):
    after: Annotated[list[Ids], Field(max_length=2)] = []
    """One set of ids for the last token, or two for the last two, oldest first. None bans everywhere."""
    forbid: Ids
    """The ids that may not come next."""

    @field_validator("after", mode="before")
    @classmethod
    def _as_sets(cls, value: Any) -> Any:
        return [[each] if isinstance(each, int) else each for each in value] if isinstance(value, list) else value


class Generation(Section):
    prefix: str = ""
    """Text that goes in front of every input."""
    chat: bool = False
    """Put each input into the tokenizer's chat template, as a user's message."""
    max_new_tokens: Annotated[int, Field(gt=0)] = 32
    """How far calibration and parity continue a causal model's samples."""
    length_ratio: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 2.0
    """An encoder-decoder's output ends at this many tokens for each of the input, plus 10."""
    bans: list[Ban] = []
    """Tokens that greedy decoding may not choose."""
    overrides: dict[str, Any] = {}
    """Settings that replace those of the model's generation config, as arguments of `generate` do."""
