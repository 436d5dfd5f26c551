"""Describes a rule that has a content key, and works out the job that it gives for one set of wildcards."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Formatter
from types import SimpleNamespace
from typing import Any

from edgekiln.errors import KilnError
from edgekiln.store.job import ByName, Job

Wildcards = Any  # With an attribute for each.


class Script(str):
    """Stands for the shell command of a rule that has a content key."""

    file: Path
    then: Path | None
    in_git: Sequence[str]
    metrics: Sequence[str]
    when: Callable[[Wildcards], Any] | None
    due_if: Callable[[Wildcards], str | None] | None
    is_late: bool

    @classmethod
    def of(
        cls,
        file: Path,
        then: Path | None = None,
        in_git: Sequence[str] = (),
        metrics: Sequence[str] = (),
        when: Callable[[Wildcards], Any] | None = None,
        due_if: Callable[[Wildcards], str | None] | None = None,
        is_late: bool = False,
    ) -> "Script":
        """`in_git` names the small outputs that DVC does not cache, and `metrics` those that it compares.

        `when` says if the rule applies to these wildcards at all.
        `due_if` gives a reason for the job to run although its outputs are up to date, if there is one.
        If it `is_late`, its inputs depend on what earlier jobs write, and are worked out again as it starts.
        """
        script = cls(f"{{params.command}} {{log:q}}  # {file.name}")
        vars(script).update(file=file, then=then, in_git=(*in_git, *metrics), metrics=metrics)
        vars(script).update(when=when, due_if=due_if, is_late=is_late)
        return script


@dataclass(frozen=True)
class Unkeyed:
    """An input that is only waited for, or a param that cannot change the outputs."""

    value: Any

    def __call__(self, wildcards: Wildcards) -> Any:
        return evaluate(self.value, wildcards)


@dataclass
class Declared:
    """Holds one job as its rule declares it."""

    rule: "Rule"
    wildcards: Wildcards
    job: Job
    files: dict[str, list[Path]] = field(default_factory=dict)  # Of each input, be it keyed or not.
    waits: list[Path] = field(default_factory=list)  # Those that are not keyed.


@dataclass(frozen=True)
class Rule:
    name: str
    description: str
    script: Script
    inputs: Mapping[str, Any]
    outputs: Mapping[str, str]  # Patterns, without their constraints.
    params: Mapping[str, Any]
    match: Callable[[str], dict[str, str] | None]  # Gives the wildcards with which the rule makes a path.
    fixed: Mapping[str, str]  # Names that its inputs and params can use like wildcards, such as its {target}.

    def with_fixed(self, wildcards: Mapping[str, str]) -> Wildcards:
        return SimpleNamespace(**{**self.fixed, **wildcards})

    def applies(self, wildcards: Mapping[str, str]) -> bool:
        return self.script.when is None or bool(self.script.when(self.with_fixed(wildcards)))

    def output_paths(self, wildcards: Mapping[str, str]) -> dict[str, Path]:
        return {name: Path(pattern.format_map(wildcards)) for name, pattern in self.outputs.items()}

    def wildcard_names(self) -> list[str]:
        return [name for _, name, _, _ in Formatter().parse(next(iter(self.outputs.values()))) if name]

    def declare(self, given: Mapping[str, str]) -> Declared:
        """What cannot be worked out is left out, and the job's `error` says why. A user's rule may yet make it."""
        wildcards, errors = self.with_fixed(given), []

        def value_of(declared: Any) -> Any:
            try:
                return evaluate(declared, wildcards)
            except KilnError as error:
                errors.append(str(error))
                return None

        roles = {name: dict(_roles(name, value_of(declared))) for name, declared in self.inputs.items()}
        values = {name: value_of(declared) for name, declared in self.params.items()}
        unkeyed = {name for name, each in (*self.inputs.items(), *self.params.items()) if isinstance(each, Unkeyed)}
        job = Job(
            script=self.script.file,
            then=self.script.then,
            inputs={role: path for name in roles if name not in unkeyed for role, path in roles[name].items()},
            outputs=self.output_paths(given),
            params={name: value for name, value in values.items() if name not in unkeyed},
            unkeyed={name: value for name, value in values.items() if name in unkeyed},
            modules=list(_modules(values)),
            error=errors[0] if errors else None,
        )
        files = {name: list(dict.fromkeys(each.values())) for name, each in roles.items()}
        return Declared(
            self, wildcards, job, files, [path for name in files if name in unkeyed for path in files[name]]
        )


def evaluate(declared: Any, wildcards: Wildcards) -> Any:
    """Works out an input or a param, which a rule gives as a pattern, a function of the wildcards or a constant."""
    if isinstance(declared, str) and not isinstance(declared, ByName):
        return declared.format_map(vars(wildcards))
    return declared(wildcards) if callable(declared) else declared


def _roles(name: str, value: Any) -> Iterator[tuple[str, Path]]:
    """An input is a path, None, or a dict or list of those."""
    if isinstance(value, str | Path):
        yield name, Path(value)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from _roles(f"{name}/{key}", item)


def _modules(value: Any) -> Iterator[str]:
    if isinstance(value, ByName):
        yield value.rpartition(":")[0] or str(value)
    for item in value.values() if isinstance(value, dict) else ():
        yield from _modules(item)
