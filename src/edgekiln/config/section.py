"""Defines the base class of every section of config.yaml, which refuses unknown keys."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from edgekiln.errors import nearest


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True)

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Turn a short form of the section into the full one."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        value = cls.expand({} if value is None else value)
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {nearest(str(key), cls.model_fields)}")
        return value
