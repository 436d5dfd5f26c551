"""Defines the keys of one of config.yaml's `graphs`."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, create_model, field_validator

from edgekiln.buckets import ascending, sizes_of
from edgekiln.config.quantization import Quantization
from edgekiln.config.section import Section
from edgekiln.limits import MAX_LENGTH
from edgekiln.registry import PartKind, targets

Size = Annotated[int, Field(gt=0, le=MAX_LENGTH)]
_SIZE: TypeAdapter[int] = TypeAdapter(Size)


def _bucket(value: Any) -> Any:
    """Checks a bucket by itself, as the union's own error would give a message for each of its members."""
    is_several = isinstance(value, list | tuple) or (isinstance(value, str) and "x" in value)
    given = (value.split("x") if isinstance(value, str) else value) if is_several else [value]
    sizes = tuple(map(_SIZE.validate_python, given or [0]))
    return sizes if sizes[1:] else sizes[0]


class _Graph(Section):
    model: str
    """The model this graph is cut from."""
    part: str = "encoder"
    """The part of the model, as its task names it."""
    buckets: list[Annotated[Size | tuple[Size, ...], BeforeValidator(_bucket)]] = []
    """Fixed input lengths; each becomes a function named L{length}. Without any, the length is dynamic.

    Where several axes vary, a bucket has a size for each: [32, 48] becomes L32x48.
    """
    max_length: Annotated[int, Field(gt=1, le=MAX_LENGTH)] | None = None
    """The longest input of a graph without buckets. Default: the model's own limit; for ExecuTorch at most 512."""
    cache_length: Annotated[int, Field(gt=1, le=MAX_LENGTH)] = 128
    """The positions in a decoder's cache. A causal model's prompt counts towards them."""
    encoder: str | None = None
    """The graph that feeds this decoder or text part. Default: its model's only encoder or vision graph."""
    embedding: Literal["host", "graph"] = "host"
    """Where tokens are looked up. In int4, and for a `runtime`, it is always the graph."""
    norm_scaling: bool = True
    """Keep the squares inside norms within fp16's range."""
    truncate: bool = False
    """Cut input that exceeds the largest bucket, and report it, instead of refusing it."""
    quantization: Quantization = Quantization()
    _kind: PartKind = PartKind()  # The config sets it, as it knows the model's task.

    @property
    def kind(self) -> PartKind:
        return self._kind

    @property
    def lengths(self) -> list[Any]:
        """Gives the lengths of the graph's functions.

        A decoder always has the single step, and its buckets are for reading a prompt.
        """
        return ascending({1, *self.buckets}) if self.kind.has_cache or self.kind.is_fixed else self.buckets

    @property
    def longest(self) -> int | None:
        return max((max(sizes_of(bucket)) for bucket in self.buckets), default=self.max_length)

    @property
    def has_host_table(self) -> bool:
        return bool(self.lengths) and self.embedding == "host" and not self.kind.is_fixed

    @classmethod
    def expand(cls, value: Any) -> Any:
        # YAML reads {buckets: 32,64,128} as buckets: 32 and two keys without values.
        if isinstance(value, dict) and isinstance(value.get("buckets"), int):
            strays = [key for key in value if isinstance(key, int) and value[key] is None]
            kept = {key: value[key] for key in value if key not in strays}
            return kept | {"buckets": [value["buckets"], *strays]}
        return value

    @field_validator("buckets", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        return re.findall(r"[^,;\s]+", value) if isinstance(value, str) else value

    @field_validator("buckets")
    @classmethod
    def _ascending(cls, value: list[Any]) -> list[Any]:
        if len({len(sizes_of(bucket)) for bucket in value}) > 1:
            raise ValueError("they differ in their number of axes. Give each a size for every axis that varies.")
        return ascending(set(value))

    def check(self) -> None:
        """Raises ValueError for settings that its kind of part, or a target, cannot take."""
        if self.buckets and self.max_length:
            raise ValueError("the largest of `buckets` is the longest input. Remove `max_length`.")
        foreign: tuple[str, ...] = ("max_length",) if self.kind.has_cache else ("cache_length",)
        foreign += ("embedding",) if self.kind.has_cache and not self.kind.is_language_model else ()
        foreign += () if self.kind.fed_by else ("encoder",)
        foreign += ("truncate", "embedding") if self.kind.needs_buckets else ()
        foreign += ("buckets", "max_length", "truncate", "embedding") if self.kind.is_fixed else ()
        if given := [key for key in foreign if getattr(self, key) != type(self).model_fields[key].default]:
            raise ValueError(f"part {self.part} has no `{given[0]}`. Remove it.")
        if self.kind.needs_buckets and not self.buckets:
            raise ValueError(f"part {self.part} needs its lengths on every target. Add `buckets`.")
        if self.kind.has_cache and self.lengths[-1] > self.cache_length:
            raise ValueError(f"a bucket is longer than the cache. Raise `cache_length` to {self.lengths[-1]} or more.")
        if self.quantization.budget_mb and not self.kind.is_language_model:
            raise ValueError("`budget_mb` is for a causal model in int4. Use the gate `size_mb` on the release.")
        for target in targets().values():
            target.check(self)


if TYPE_CHECKING:
    Graph = _Graph
else:  # Each target brings the keys under its own name.
    Graph = create_model(
        "Graph", __base__=_Graph, **{name: (each.Settings, each.Settings()) for name, each in targets().items()}
    )
