"""All jobs of a project, and why each one is due. Snakemake, `why` and `reproduce` ask the same plan."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from edgekiln.config.model import Config
from edgekiln.errors import KilnError, nearest
from edgekiln.extras import EXTRAS, missing
from edgekiln.pipeline.changes import changes
from edgekiln.pipeline.graph_jobs import GraphJobs
from edgekiln.pipeline.job import Job, earlier_runs, job_name
from edgekiln.pipeline.model_jobs import ModelJobs, Offer
from edgekiln.pipeline.release_jobs import ReleaseJobs
from edgekiln.pipeline.runner_job import runner_offer
from edgekiln.store.code import installed_version
from edgekiln.store.dvc_files import committed_records
from edgekiln.store.records import Record, last_record


class Plan:
    """Paths are relative to the working directory, which is the project's folder."""

    def __init__(self, config: Config, version_of: Callable[[str], str] = installed_version) -> None:
        self.version_of = version_of
        self.models = {name: ModelJobs(name, model) for name, model in config.models.items()}
        for jobs in self.models.values():
            jobs.sharers = [m for m in self.models.values() if m.model.adapter and m.backbone == jobs.backbone]
        self.graphs = {name: GraphJobs(name, g, self.models[g.model]) for name, g in config.graphs.items()}
        for name, graph in self.graphs.items():
            graph.encoder = self.graphs.get(config.encoder_of(name) or "")
        self.releases = {name: ReleaseJobs(name, r, self.graphs) for name, r in config.releases.items()}
        self._offers: dict[Path, Offer] = {}
        self._extras: dict[Path, str | None] = {}
        owners: list[tuple[Iterable[Offer], str | None]] = [([runner_offer()], "executorch")]
        owners += [(jobs.offers(), jobs.extra) for jobs in self.models.values()]
        for graph in self.graphs.values():
            owners += [(graph.offers(), None), *((jobs.offers(), target) for target, jobs in graph.targets.items())]
        owners += [(jobs.offers(), None) for jobs in self.releases.values()]
        for offers, extra in owners:
            for offer in offers:
                for path in offer[0].values():
                    self._offers.setdefault(path, offer)
                    self._extras[path] = extra
        self._jobs: dict[Path, Job] = {}
        self._due: dict[str, bool] = {}

    @property
    def outputs(self) -> dict[str, dict[str, Path]]:
        """Every job's output paths, by job name."""
        return {job_name(next(iter(outputs.values()))): outputs for outputs, _ in self._offers.values()}

    @cached_property
    def committed(self) -> dict[str, Record]:
        return committed_records()

    def makes(self, path: Path | str) -> bool:
        return Path(path) in self._offers

    def job(self, target: Path | str) -> Job:
        path = Path(os.path.relpath(target))
        if path not in self._offers:
            hint = nearest(str(path), map(str, self._offers))
            raise KilnError(f"{target}: config.yaml defines no such result. {hint}")
        outputs, make = self._offers[path]
        first = next(iter(outputs.values()))
        if first not in self._jobs:
            for package in EXTRAS.get(self._extras[first] or "", ()):
                if self.version_of(package) == "absent":
                    raise KilnError(f"{target}: {missing(package)}")
            self._jobs[first] = make(outputs)
        return self._jobs[first]

    def upstream(self, job: Job) -> list[Job]:
        return list({j.name: j for j in map(self.job, filter(self.makes, job.inputs.values()))}.values())

    def lineage(self, job: Job, seen: set[str] | None = None) -> Iterator[Job]:
        """The job and all it depends on, each after its own dependencies."""
        seen = set() if seen is None else seen
        if job.name not in seen:
            seen.add(job.name)
            for earlier in self.upstream(job):
                yield from self.lineage(earlier, seen)
            yield job

    def is_due(self, job: Job) -> bool:
        if job.name not in self._due:
            # New settings settle it at once. The job then hashes a new checkpoint while the libraries load.
            is_new = all(record.settings != job.settings for record in self._known(job))
            self._due[job.name] = bool(self.waits_for(job) or is_new or self.reasons(job))
        return self._due[job.name]

    def waits_for(self, job: Job) -> list[Job]:
        """Due jobs that feed this one. Whether it changes is known only once they have run."""
        return [earlier for earlier in self.upstream(job) if self.is_due(earlier)]

    def reasons(self, job: Job) -> list[str]:
        """Why the job is due; empty if it is up to date."""
        return [f"waits for {other.output}" for other in self.waits_for(job)] or self._own_reasons(job)

    def previous(self, job: Job) -> Record | None:
        """The run that the job's present outputs came from, as far as can be told."""
        known = self._known(job)
        return next((record for record in known if record.outputs_are_at(job.outputs)), known[0] if known else None)

    def is_built(self, job: Job) -> bool:
        """Whether the outputs are those of the job as it stands, even if one is a failed report."""
        return not self.waits_for(job) and self._matches(job, job.record(self.version_of))

    def _known(self, job: Job) -> list[Record]:
        return [record for record in (last_record(job.name), self.committed.get(job.name)) if record]

    def _matches(self, job: Job, now: Record) -> bool:
        return any(record.outputs_are_at(job.outputs) for record in earlier_runs(now.key, self.committed))

    def _own_reasons(self, job: Job) -> list[str]:
        now = job.record(self.version_of)
        if self._matches(job, now):
            return list(filter(None, [job.unsettled()]))
        previous = self.previous(job)
        if previous is None:
            return ["it has not been built yet"]
        if previous.key != now.key:
            return changes(previous, now) or ["its inputs have other roles"]
        damaged = [path for role, path in job.outputs.items() if not previous.outputs[role].is_at(path)]
        return [f"output {path} {'was modified' if path.exists() else 'is missing'}" for path in damaged]
