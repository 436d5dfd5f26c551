"""Defines the keys of one of config.yaml's `models`. Each task brings further ones in its entry."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, create_model, model_validator

from edgekiln.config.checkpoints import Adapter, Checkpoints
from edgekiln.config.gates import COMMON_GATES, Gate, all_gates
from edgekiln.config.section import Section
from edgekiln.config.subclasses import extended_task
from edgekiln.config.task_settings import ExtraFile, TaskSettings
from edgekiln.errors import nearest, some
from edgekiln.registry import TaskEntry, built_in_tasks, hosts, tasks

_HEADS = tuple(dict.fromkeys(head for entry in tasks().values() for head in entry.heads))
_FOR_OWN_TASKS = ("options", "files", "env", "merge_layers")
_SETTINGS = tuple(dict.fromkeys(entry.settings for entry in tasks().values() if entry.settings))


class _Model(Section):
    task: str = "text-encoder"
    """A built-in task, or your own as file.py:Class."""
    source: str | None = None
    """Hub id or folder: the architecture, the tokenizer and the default weights."""
    revision: str | None = None
    """Commit, tag or branch of a hub source. A full commit hash needs no network to plan."""
    checkpoints: Checkpoints | None = None
    """Weights from a training run, instead of the source's."""
    adapter: Adapter | None = None
    """A LoRA adapter to merge into the weights."""
    merge_layers: list[str] = []
    """Classes of your own model, such as LoRALinear, whose every instance is merged into one plain linear layer."""
    head: Literal[_HEADS] | None = None  # type: ignore[valid-type]
    """What an encoder carries on top of its hidden states."""
    options: dict[str, Any] = {}
    """Keyword arguments for your own task class."""
    files: list[str] = []
    """Files or folders that your own task reads and that a build cannot see it open."""
    env: list[str] = []
    """Environment variables that your own task reads, so that a change to one rebuilds."""
    calibration: str = "data/calibration.txt"
    """Samples that set the norm scales and guide quantization."""
    evaluation: str = "data/evaluation.txt"
    """Samples that parity is judged on. None may also be a calibration sample."""
    share_samples: bool = False
    """Make a release's golden calls from the evaluation samples, which anyone who has the app can then read."""
    ignore_fields: list[str] = []
    """Fields of the sample files that are no input of the model. Any other that the task does not read is refused."""

    @cached_property
    def entry(self) -> TaskEntry:
        """A class of the user's has the parts of the task that it extends."""
        if self.task in tasks():
            return tasks()[self.task].heads.get(self.head or "") or tasks()[self.task]
        base = extended_task(self.task)
        return (
            TaskEntry(self.task, base.parts, base.hosts, has_clients=base.has_clients) if base else TaskEntry(self.task)
        )

    @property
    def is_built_in(self) -> bool:
        return self.task in built_in_tasks()

    @property
    def is_adapted(self) -> bool:
        """Says whether its weights are merged from a backbone's."""
        return bool(self.adapter or self.merge_layers)

    @property
    def gates(self) -> list[Gate]:
        """Lists the gates whose metrics the model's task may have. A user's own class may compute any of them."""
        return [*COMMON_GATES, *self.entry.gates] if self.is_built_in else list(all_gates().values())

    @property
    def hosts(self) -> dict[str, str]:
        return dict(self.entry.hosts) or {"tensors": hosts()["tensors"]}

    @property
    def class_options(self) -> dict[str, Any]:
        return {key: value for each in self._settings for key, value in each.class_options(self).items()}

    @property
    def extra_files(self) -> list[ExtraFile]:
        return [file for each in self._settings for file in each.extra_files(self)]

    @property
    def configuration(self) -> dict[str, Any]:
        """Gives the keys that shape no module, and only say how it is asked and read, without their defaults."""
        sections = {key for key in _TASK_KEYS if isinstance(getattr(self, key), Section)}
        return self.model_dump(include={*sections, "ignore_fields", "labels"}, exclude_defaults=True)

    @property
    def _settings(self) -> tuple[type[TaskSettings], ...]:
        """A class of the user's may extend any task, so all keys are open to it."""
        return (tasks()[self.task].settings or TaskSettings,) if self.is_built_in else _SETTINGS

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.task not in tasks() and ".py:" not in self.task:
            raise ValueError(f"unknown task '{self.task}'. {nearest(self.task, tasks())} Yours is file.py:Class.")
        if self.source is None and (self.is_built_in or self.checkpoints is None):
            raise ValueError("`source` is missing. Give a hub id or a folder.")
        if self.adapter and self.merge_layers:
            raise ValueError("`adapter` and `merge_layers` both merge into the weights. Keep one.")
        if self.is_built_in:
            self._check_keys(tasks()[self.task])
        for each in self._settings:
            each.check(self)
        return self

    def _check_keys(self, entry: TaskEntry) -> None:
        if given := [key for key in _FOR_OWN_TASKS if getattr(self, key)]:
            raise ValueError(f"`{given[0]}` is for a task of your own. Remove it.")
        if self.head and not entry.heads:
            raise ValueError(f"task {self.task} has no `head`. Remove it.")
        if self.head and self.head not in entry.heads:
            raise ValueError(f"task {self.task} has no head {self.head}. {nearest(self.head, entry.heads)}")
        own = _key_names(entry.settings or TaskSettings)
        for key in _changed_keys(self.model_dump(include=set(_TASK_KEYS), exclude_defaults=True)):
            owners = [name for name, each in tasks().items() if each.settings and key in _key_names(each.settings)]
            if owners and key not in own:  # A key that no task declares is an entry of a free mapping.
                raise ValueError(f"task {self.task} has no `{key}`, which is for task {some(owners)}. Remove it.")


def _changed_keys(dumped: dict[str, Any]) -> list[str]:
    inner = (f"{key}.{name}" for key, value in dumped.items() if isinstance(value, dict) for name in value)
    return [*dumped, *inner]


def _key_names(settings: type[BaseModel]) -> list[str]:
    return _changed_keys(settings().model_dump())


def _task_keys() -> dict[str, Any]:
    """Where one task extends a section that others have too, the model gets the extended one."""
    keys: dict[str, Any] = {}
    for settings in _SETTINGS:
        for key, field in settings.model_fields.items():
            if key not in keys or isinstance(field.default, type(keys[key][1].default)):
                keys[key] = field.annotation, field
    return keys


_TASK_KEYS = _task_keys()
if TYPE_CHECKING:
    Model = _Model
else:
    Model = create_model("Model", __base__=_Model, **_TASK_KEYS)
    Model.described_in = _SETTINGS
