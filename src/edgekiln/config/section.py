"""Defines the base class of every section of config.yaml, which refuses unknown keys."""

import ast
import inspect
import textwrap
from itertools import pairwise
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from edgekiln.errors import nearest


def _describe(schema: dict[str, Any], section: type["Section"]) -> None:
    """Gives each key its docstring. `use_attribute_docstrings` would read them in every process, for 0.3 s."""
    bases = (base for each in (section, *section.described_in) for base in each.__mro__)
    for base in (base for base in bases if issubclass(base, Section)):
        try:
            (definition,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
        except OSError:  # It was made by `create_model`.
            continue
        for pair in pairwise(ast.iter_child_nodes(definition)):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(value=ast.Constant(value=str(text))):
                    schema["properties"].get(key, {}).setdefault("description", inspect.cleandoc(text))


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, json_schema_extra=_describe, coerce_numbers_to_str=True)

    described_in: ClassVar[tuple[type, ...]] = ()  # Further classes that hold the docstrings of its keys.

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Turns a short form of the section into the full one."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        value = cls.expand({} if value is None else value)
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {nearest(str(key), cls.model_fields)}")
        return value
