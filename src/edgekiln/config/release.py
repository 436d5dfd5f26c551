"""Defines the keys of one of config.yaml's `releases`."""

import math
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, create_model, field_validator, model_validator

from edgekiln.config.gates import Gate, all_gates
from edgekiln.config.section import Section
from edgekiln.errors import nearest, some
from edgekiln.registry import targets


class _Gates(Section):
    """Each is a number, or .inf for no limit."""

    @field_validator("*", mode="before")
    @classmethod
    def _is_a_number(cls, value: Any) -> Any:
        if str(value).lower().lstrip("+-.") == "nan":
            raise ValueError("NaN is no limit that a figure can meet. Give a finite number, or .inf for no limit.")
        return value


def _key_for(gate: Gate) -> tuple[Any, Any]:
    lowest, highest = gate.bounds

    def check(limit: float) -> float:
        if math.isfinite(limit) and not lowest <= limit <= highest:
            raise ValueError(f"{limit:g} is not between 0 and {highest:g}. Correct it, or write .inf for no limit.")
        return limit

    kind = Annotated[float, AfterValidator(check) if math.isfinite(highest) else Field(ge=0 if lowest == 0 else None)]
    tiers = {"fp32": gate.fp32, "fp16": gate.fp16, "quantized": gate.quantized, "int4": gate.int4}
    defaults = "; ".join(f"{tier}: {limit:g}" for tier, limit in tiers.items() if limit is not None)
    return kind | None, Field(None, description=gate.description + (f" Default for {defaults}." if defaults else ""))


if TYPE_CHECKING:
    Gates = _Gates
else:
    Gates = create_model("Gates", __base__=_Gates, **{name: _key_for(gate) for name, gate in all_gates().items()})


class Names(Section):
    model: str
    """The artifact's name in the app."""
    tokens: str | None = None
    """The name of tokens.txt, or of tokenizer.json, in the app."""

    @field_validator("model", "tokens")
    @classmethod
    def _one_name(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"[^./\\][^/\\]*", value):
            raise ValueError(f"'{value}' is not a plain file name. The folder belongs in `copy_to`.")
        return value

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if self.model.casefold() == (self.tokens or "").casefold():
            raise ValueError("`model` and `tokens` are the same. Give each its own name.")
        return self


class Release(Section):
    target: str
    """The file format to build."""
    runtime: str | None = None
    """For a causal language model, the library that loads the release, where its target offers one."""
    graphs: Annotated[dict[str, str], Field(min_length=1)]
    """The recipe of each graph to ship. In a plain list each has its target's first: fp32, or fp16 on an NPU."""
    gates: Gates = Gates()
    """Limits that replace the recipe's defaults, one by one."""
    clients: list[Literal["kotlin"]] = []
    """Libraries that must give the Python host's answers on the evaluation samples. `kotlin` needs Java and Maven."""
    require_verification: bool = False
    """Release only the bytes that `edgekiln verify` has passed on a Mac."""
    copy_to: str | None = None
    """Folder that receives the release after it has passed."""
    copy_as: Names | None = None
    """Deliver only the model and its tokens, under these names."""

    @property
    def built_for(self) -> str:
        """Gives the name under which the release's artifacts are built."""
        return self.runtime or self.target

    @property
    def given_limits(self) -> dict[str, float]:
        """Gives the limits that the release sets. An infinite one takes a default away."""
        return self.gates.model_dump(exclude_none=True)

    @property
    def own_limits(self) -> dict[str, float]:
        return {name: limit for name, limit in self.given_limits.items() if math.isfinite(limit)}

    @field_validator("graphs", mode="before")
    @classmethod
    def _as_mapping(cls, value: Any) -> Any:
        """The config fills in a recipe that is left empty, as the default depends on the graph."""
        given = dict.fromkeys(map(str, value)) if isinstance(value, list) else value
        return {name: recipe or "" for name, recipe in given.items()} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        if self.target not in targets():
            raise ValueError(f"unknown target '{self.target}'. {nearest(self.target, targets())}")
        if self.runtime and self.runtime not in (own := targets()[self.target].runtimes):
            fix = f"It has {', '.join(own)}." if own else "Remove the key."
            raise ValueError(f"{self.target} has no runtime '{self.runtime}'. {fix}")
        if self.runtime and len(self.graphs) > 1:
            raise ValueError("a runtime loads one model from a folder. Give each graph a release of its own.")
        recipes = targets()[self.target].recipes
        for recipe in filter(None, self.graphs.values()):
            if recipe not in recipes:
                raise ValueError(f"{self.target} has no recipe '{recipe}'. {nearest(recipe, recipes)}")
        if self.clients and (self.runtime or targets()[self.target].client not in self.clients):
            able = [name for name, target in targets().items() if target.client in self.clients]
            raise ValueError(
                f"the Kotlin library opens releases for {some(able)}, with no `runtime`. Remove `clients`."
            )
        if self.require_verification and not targets()[self.target].verified_on:
            raise ValueError("`require_verification` is for a target whose parity may be emulated. Remove it.")
        if self.copy_as and (not self.copy_to or len(self.graphs) > 1):
            raise ValueError("`copy_as` names the files of one graph in `copy_to`. Set that, and ship one graph.")
        return self
