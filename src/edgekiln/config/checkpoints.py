"""Defines the `checkpoints` and `adapter` settings of a model."""

from typing import Any, Literal, Self

from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator

from edgekiln.config.section import Section


class Best(Section):
    metric: str
    """Name of a number stored in each checkpoint; dots descend into nested entries."""
    mode: Literal["min", "max"]
    """Whether the lowest or the highest value is best."""
    count: PositiveInt = 1
    """How many of the best to average."""


class Checkpoints(Section):
    glob: str | None = None
    """Pattern that matches the run's checkpoint files or folders."""
    files: list[str] = []
    """Checkpoints to average, oldest first, instead of a pattern."""
    after: str | None = None
    """An output of one of your own rules. The checkpoints are looked for only once it is built."""
    average_last: PositiveInt | None = None
    """Average this many, by step number. Default: the newest alone, or all of `files`."""
    best: str | Best | None = None
    """A named checkpoint, or the best ones by a stored metric."""
    key: str | None = None
    """Entry that holds the weights, such as model_ema. Needed when there are several."""
    config_key: Literal[False] | str | None = None
    """Entry that holds the model's config. Default: model_config or config. false reads none."""
    drop: list[str] = []
    """Tensors to leave out, by name, module name or wildcard pattern."""
    trust_pickle: bool = False
    """Let a checkpoint run code while it loads. Only for files you made yourself."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"glob": value}
        return {"files": value} if isinstance(value, list) else value

    @field_validator("files", "drop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_selection(self) -> Self:
        if self.glob and self.files:
            raise ValueError("give `glob` or `files`, not both.")
        if not (self.glob or self.files or isinstance(self.best, str)):
            raise ValueError("names no checkpoint. Add `glob` or `files`.")
        if self.best and self.average_last:
            raise ValueError("`best` and `average_last` both select. Keep one; `best.count` averages.")
        return self


class Adapter(Section):
    path: str
    """A PEFT folder, or a safetensors file of lora_A and lora_B pairs."""
    alpha: PositiveFloat | None = None
    """LoRA alpha of a bare file: the update is alpha / r * B A. Default: the one in its metadata."""
    drop: list[str] = []
    """Tensors of the adapter to leave out, by name, module name or wildcard pattern."""

    @field_validator("drop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value
