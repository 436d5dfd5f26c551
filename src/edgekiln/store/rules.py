"""Reads what a Snakemake rule declares, and works out the job that it gives for one set of wildcards."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from edgekiln.errors import KilnError
from edgekiln.store.job import Code, Job

Wildcards = Any  # With an attribute for each.
_WILDCARD = re.compile(r"\{(\w+)(?:,((?:[^{}]|\{[\d,]+\})*))?\}")


class Script(str):
    """The shell command of a rule that has a content key."""

    file: Path
    then: Path | None
    in_git: Sequence[str]
    metrics: Sequence[str]
    when: Callable[[Wildcards], Any] | None
    due_if: Callable[[Wildcards], str | None] | None

    @classmethod
    def of(
        cls,
        file: Path,
        then: Path | None = None,
        in_git: Sequence[str] = (),
        metrics: Sequence[str] = (),
        when: Callable[[Wildcards], Any] | None = None,
        due_if: Callable[[Wildcards], str | None] | None = None,
    ) -> "Script":
        """`in_git` names the small outputs that DVC does not cache, and `metrics` those that it compares.

        `when` says if the rule applies to these wildcards at all.
        `due_if` gives a reason for the job to run although its outputs are up to date, if there is one.
        """
        script = cls(f"{{params.command}} {{log:q}}  # {file.name}")
        vars(script).update(file=file, then=then, in_git=(*in_git, *metrics), metrics=metrics, when=when, due_if=due_if)
        return script


@dataclass(frozen=True)
class Unkeyed:
    """An input that is only waited for, or a param that cannot change the outputs."""

    value: Any

    def __call__(self, wildcards: Wildcards) -> Any:
        return _evaluate(self.value, wildcards)


@dataclass
class Declared:
    """One job, as its rule declares it."""

    rule: "Rule"
    wildcards: Wildcards
    job: Job
    files: dict[str, list[Path]] = field(default_factory=dict)  # Of each input, be it keyed or not.
    waits: list[Path] = field(default_factory=list)  # Those that are not keyed.


@dataclass(frozen=True)
class Rule:
    name: str
    script: Script
    inputs: Mapping[str, Any]
    outputs: Mapping[str, str]
    params: Mapping[str, Any]

    @classmethod
    def of(cls, rule: Any) -> "Rule":
        inputs, outputs, params = (dict(each.items()) for each in (rule.input, rule.output, rule.params))
        if (len(inputs), len(outputs), len(params)) != (len(rule.input), len(rule.output), len(rule.params)):
            raise KilnError(f"{rule.snakefile}: rule {rule.name} must name each of its inputs, outputs and params.")
        return cls(rule.name, rule.shellcmd, inputs, {name: str(each) for name, each in outputs.items()}, params)

    def match(self, path: str) -> dict[str, str] | None:
        """The wildcards with which this rule makes the path."""
        found = (re.fullmatch(_as_regex(pattern), path) for pattern in self.outputs.values())
        return next((match.groupdict() for match in found if match), None)

    def applies(self, wildcards: Mapping[str, str]) -> bool:
        return self.script.when is None or bool(self.script.when(SimpleNamespace(**wildcards)))

    def output_paths(self, wildcards: Mapping[str, str]) -> dict[str, Path]:
        return {name: Path(_filled(pattern, wildcards)) for name, pattern in self.outputs.items()}

    def wildcard_names(self) -> list[str]:
        return [name for name, _ in _WILDCARD.findall(next(iter(self.outputs.values())))]

    def declare(self, given: Mapping[str, str]) -> Declared:
        """What cannot be worked out is left out, and the job's `error` says why. A user's rule may yet make it."""
        wildcards, errors = SimpleNamespace(**given), []

        def value_of(declared: Any) -> Any:
            try:
                return _evaluate(declared, wildcards)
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


def _evaluate(declared: Any, wildcards: Wildcards) -> Any:
    if isinstance(declared, str) and not isinstance(declared, Code):
        return _filled(str(declared), vars(wildcards))
    return declared(wildcards) if callable(declared) else declared


def _filled(pattern: str, wildcards: Mapping[str, str]) -> str:
    return _WILDCARD.sub(lambda match: wildcards[match[1]], pattern)


def _as_regex(pattern: str) -> str:
    pieces = _WILDCARD.split(pattern)
    named = [f"(?P<{name}>{constraint or '.+'})" for name, constraint in zip(pieces[1::3], pieces[2::3], strict=True)]
    return "".join(re.escape(text) + group for text, group in zip(pieces[::3], [*named, ""], strict=True))


def _roles(name: str, value: Any) -> Iterator[tuple[str, Path]]:
    """An input is a path, None, or a dict or list of those."""
    if isinstance(value, str | Path):
        yield name, Path(value)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from _roles(f"{name}/{key}", item)


def _modules(value: Any) -> Iterator[str]:
    if isinstance(value, Code):
        yield value.rpartition(":")[0] or str(value)
    for item in value.values() if isinstance(value, dict) else ():
        yield from _modules(item)
