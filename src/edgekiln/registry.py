"""The built-in tasks and targets. Entries are names, so that looking one up imports nothing."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TaskEntry:
    task: str  # module:class
    parts: tuple[str, ...]


@dataclass(frozen=True)
class TargetEntry:
    runner: str  # module:function that opens a saved artifact
    recipes: tuple[str, ...]


TASKS = {
    "text-encoder": TaskEntry("edgekiln.tasks.text_encoder:TextEncoder", ("encoder",)),
}

TARGETS = {
    "coreml": TargetEntry("edgekiln.targets.coreml.run:open_package", ("fp16", "fp32")),
}
