"""Follows the rules from a result back to its sources, and says by content which of those jobs are due, and why.

Snakemake, `edgekiln why` and `edgekiln reproduce` all ask this. Paths are relative to the project's folder.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Protocol

from edgekiln.errors import KilnError, nearest
from edgekiln.store.dvc.stages import committed_records
from edgekiln.store.job import Job, earlier_runs, job_name
from edgekiln.store.keys.changes import changes
from edgekiln.store.keys.records import Content, Record, last_record
from edgekiln.store.rules import Declared, Rule


class Project(Protocol):
    """Says what only the config knows about the rules' wildcards."""

    def defines(self, wildcards: Mapping[str, str]) -> bool: ...

    def wildcard_values(self) -> Mapping[str, Sequence[str]]: ...

    def users_output(self, path: Path) -> Path | None:
        """Finds the output of one of the user's own rules that is, or holds, this path."""

    def version_of(self, package: str) -> str: ...

    def forget(self) -> None:
        """Drops all that it has read from disk."""


class Jobs:
    """It remembers its answers, so it holds for one moment."""

    def __init__(
        self, rules: Sequence[Rule], project: Project, is_forced: Callable[[Declared], bool] | None = None
    ) -> None:
        self.rules, self.project, self._is_forced = rules, project, is_forced
        self._makers: dict[str, tuple[Rule, dict[str, str]] | None] = {}
        self._declared: dict[str, Declared] = {}
        self._due: dict[str, bool] = {}
        self._follows: dict[str, bool] = {}

    @cached_property
    def committed(self) -> dict[str, Record]:
        return committed_records()

    def maker(self, path: Path | str) -> tuple[Rule, dict[str, str]] | None:
        if (name := os.path.relpath(path)) not in self._makers:
            matches = ((rule, found) for rule in self.rules if (found := rule.match(name)) is not None)
            self._makers[name] = next((m for m in matches if self.project.defines(m[1]) and m[0].applies(m[1])), None)
        return self._makers[name]

    def declared(self, target: Path | str) -> Declared:
        if (maker := self.maker(target)) is None:
            raise KilnError(
                f"{target}: config.yaml defines no such result. {nearest(str(target), dict.fromkeys(self._results()))}"
            )
        rule, wildcards = maker
        if (name := job_name(next(iter(rule.output_paths(wildcards).values())))) not in self._declared:
            self._declared[name] = rule.declare(wildcards)
            self._declared[name].job.forced = bool(self._is_forced and self._is_forced(self._declared[name]))
        return self._declared[name]

    def job(self, target: Path | str) -> Job:
        """Raises for a job whose inputs are at fault, unless a user's rule has yet to make them."""
        job = self.declared(target).job
        if job.error and not self.follows_users_rule(job):
            raise KilnError(job.error)
        return job

    def upstream(self, job: Job) -> list[Job]:
        return list({each.name: each for each in map(self.job, filter(self.maker, job.inputs.values()))}.values())

    def lineage(self, job: Job, seen: set[str] | None = None) -> Iterator[Job]:
        """Gives the job and all it depends on, each after its own dependencies."""
        seen = set() if seen is None else seen
        if job.name not in seen:
            seen.add(job.name)
            for earlier in self.upstream(job):
                yield from self.lineage(earlier, seen)
            yield job

    def follows_users_rule(self, job: Job) -> bool:
        """Says whether a user's rule feeds the job.

        Then only Snakemake knows if it is due, and its inputs are known only when it starts.
        """
        if job.name not in self._follows:
            paths = (*job.inputs.values(), *self.declared(job.output).waits)
            is_fed = any(self.project.users_output(path) for path in paths if not self.maker(path))
            earlier = (self.declared(path).job for path in job.inputs.values() if self.maker(path))
            self._follows[job.name] = is_fed or any(map(self.follows_users_rule, earlier))
        return self._follows[job.name]

    def is_due(self, job: Job) -> bool:
        if job.name not in self._due:
            # New params settle it at once. The job then hashes a new checkpoint while the libraries load.
            is_new = job.is_result and all(record.settings != job.params for record in self._known(job))
            self._due[job.name] = bool(self.waits_for(job) or job.forced or is_new or self.reasons(job))
        return self._due[job.name]

    def waits_for(self, job: Job) -> list[Job]:
        """Lists the due jobs that feed this one. Whether it changes is known only once they have run."""
        return [earlier for earlier in self.upstream(job) if self.is_due(earlier)]

    def reasons(self, job: Job) -> list[str]:
        """Why the job is due; empty if it is up to date."""
        return [f"waits for {other.output}" for other in self.waits_for(job)] or self._own_reasons(job)

    def previous(self, job: Job) -> Record | None:
        """The run that the job's present outputs came from, as far as can be told."""
        known = self._known(job)
        return next((record for record in known if record.outputs_are_at(job.outputs)), known[0] if known else None)

    def is_built(self, job: Job) -> bool:
        """Says whether the outputs are those of the job as it stands, even if one is a failed report."""
        return not (self.waits_for(job) or self.unmade(job)) and self._matches(job, job.record(self.project.version_of))

    def own_changes(self, job: Job) -> list[str]:
        """Lists what differs from the job's last run, apart from the outputs of other jobs."""
        if (previous := self.previous(job)) is None or self.unmade(job):
            return self.unmade(job)
        before = {content.path: content for content in previous.inputs.values()}
        made = {role: path.as_posix() for role, path in job.inputs.items() if self.maker(path)}
        assumed = {role: before.get(path) or Content(path=path, md5="", size=0) for role, path in made.items()}
        return changes(previous, job.record(self.project.version_of, assumed))

    def _known(self, job: Job) -> list[Record]:
        return [record for record in (last_record(job.name), self.committed.get(job.name)) if record]

    def _matches(self, job: Job, now: Record) -> bool:
        return any(record.outputs_are_at(job.outputs) for record in earlier_runs(now.key, self.committed))

    def unmade(self, job: Job) -> list[str]:
        paths = (*job.inputs.values(), *self.declared(job.output).waits)
        absent = [
            path for path in paths if not path.exists() and not self.maker(path) and self.project.users_output(path)
        ]
        return [f"waits for your rule to make {path}" for path in absent] or list(filter(None, [job.error]))

    def _own_reasons(self, job: Job) -> list[str]:
        if unmade := self.unmade(job):
            return unmade
        now, declared = job.record(self.project.version_of), self.declared(job.output)
        if self._matches(job, now):
            due_if = declared.rule.script.due_if
            return list(filter(None, [due_if and due_if(declared.wildcards)]))
        previous = self.previous(job)
        if previous is None:
            return ["it has not been built yet"]
        if previous.key != now.key or previous.changed_since():
            return changes(previous, now) or ["its inputs have other roles"]
        damaged = [path for role, path in job.outputs.items() if not previous.outputs[role].is_at(path)]
        return [f"output {path} {'was modified' if path.exists() else 'is missing'}" for path in damaged]

    def _results(self) -> Iterator[str]:
        values = self.project.wildcard_values()
        for rule in self.rules:
            names = rule.wildcard_names()
            for chosen in product(*(values.get(name, ()) for name in names)):
                paths = rule.output_paths(dict(zip(names, chosen, strict=True))).values()
                yield from (str(path) for path in paths if self.maker(path))
