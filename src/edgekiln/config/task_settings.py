"""Defines the base class of the keys that a task adds to a model in config.yaml."""

from dataclasses import dataclass
from typing import Any

from edgekiln.config.section import Section


@dataclass(frozen=True)
class ExtraFile:
    """A file that one of a task's keys names. It is put beside the source's config, where the task reads it."""

    key: str
    path: str
    name: str  # In the source's folder.
    copier: str = "shutil:copyfile"  # module:function, which may also check and normalise it.


class TaskSettings(Section):
    """Its fields become keys of a model. Each method is given the whole model, which has every task's keys.

    A key whose value is a `Section` reaches the task's class through its `configure`.
    """

    @classmethod
    def check(cls, model: Any) -> None:
        """Raises ValueError if the keys contradict each other."""

    @classmethod
    def class_options(cls, model: Any) -> dict[str, Any]:
        """Gives arguments for the task's class. They may shape the module, so a change to one traces it again."""
        return {}

    @classmethod
    def extra_files(cls, model: Any) -> list[ExtraFile]:
        return []
