"""Implements the commands on a release's versions: `history`, `compare`, `accept` and `rollback`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from edgekiln.config import paths
from edgekiln.config.load import CONFIG_FILE, read_settings
from edgekiln.errors import KilnError, nearest
from edgekiln.parity.sizes import total_mb
from edgekiln.release.history.comparison import Comparison, compare
from edgekiln.release.history.log import History
from edgekiln.release.history.shipping import check_available
from edgekiln.report.summary import aligned

Overrides = Mapping[str, Any]


def show_history(release: str, *, as_json: bool) -> str:
    history = _history_of(release)
    versions = {number: history.version(content_id) for content_id, number in history.numbers.items()}
    if as_json:
        listed = [
            {"version": number}
            | version.model_dump(include={"id", "checkpoints", "sources", "metrics", "size", "artifacts"})
            | {"size_mb": total_mb(version.size), "is_current": version.id == history.current}
            for number, version in versions.items()
        ]
        return json.dumps(listed, indent=2)
    if not versions:
        return f"{history.release} has shipped nothing yet."
    rows = [["Version", "Id", "Checkpoint", "Score", "MB", ""]]
    for number, version in versions.items():
        score = "-" if version.metrics.get("score") is None else f"{version.metrics['score']:.3g}"
        state = ("held by a rollback" if history.is_held else "shipped") if version.id == history.current else ""
        rows.append([str(number), version.id, version.origin, score, f"{total_mb(version.size):.3g}", state])
    return aligned(rows)


def show_comparison(release: str, first: int | None, second: int | None, overrides: Overrides) -> Iterator[str]:
    history = _history_of(release)
    if second is None:
        found = _current_comparison(history.release, overrides)
        if first is not None and history.id_of(first) != found.against:
            found = compare(history.version(history.id_of(first)), found.candidate)
    else:
        found = compare(history.version(history.id_of(first or 0)), history.version(history.id_of(second)))
    new = found.candidate
    name = f"version {history.numbers[new.id]}" if new.id in history.numbers else "the candidate"
    if found.against is None:
        yield f"There is nothing to compare {name} ({new.origin}) with: it is the first."
        return
    old = history.version(found.against)
    yield f"From version {history.numbers[old.id]} ({old.origin}) to {name} ({new.origin}):"
    yield f"size is {total_mb(new.size):.3g} MB, and was {total_mb(old.size):.3g}"
    if not found.scores and not found.notes:
        yield "there is no score to compare: the two have no labelled sample in common"
    yield from found.lines(flips=len(found.flips))
    if not found.breaks:
        yield "the interface is the same"


def accept(release: str, overrides: Overrides) -> str:
    history = _history_of(release)
    found = _current_comparison(history.release, overrides)
    if not history.stops(found):
        return f"Nothing stops the candidate of {history.release}, so there is nothing to accept."
    history.add("accepted", found.candidate)
    then = f"edgekiln rollback {history.release} --lift, and then snakemake" if history.is_held else "snakemake"
    return (
        f"Accepted {found.candidate.origin} ({found.candidate.id}), although {'; '.join(found.reasons)}.\n"
        f"To ship it, run {then}. Any other candidate is compared as usual."
    )


def roll_back(release: str, number: int | None, overrides: Overrides) -> Iterator[str]:
    history = _history_of(release)
    if history.current is None:
        raise KilnError(f"{history.folder}: {history.release} has shipped nothing, so there is nothing to go back to.")
    wanted = history.baseline_for(history.current) if number is None else history.id_of(number)
    if wanted is None:
        raise KilnError(f"{history.folder}: no version came before the one that is shipped. Name the one to hold.")
    version = history.version(wanted)
    check_available(version)
    _rules(history.release, overrides)  # So that a faulty config is named before anything has changed.
    # From here on, the next build would finish the rollback.
    if not (history.is_held and history.current == wanted):
        history.add("rolled back", version)
    _restore_now(history.release, overrides)
    yield f"{history.release} is back at version {history.numbers[wanted]} ({version.origin})."
    yield f"It stays there until `edgekiln rollback {history.release} --lift`. Commit {history.folder} to tell others."


def lift(release: str) -> str:
    history = _history_of(release)
    if not (history.is_held and history.current):
        return f"No rollback holds {history.release}."
    history.add("lifted", history.version(history.current))
    number = history.numbers[history.current]
    return f"Lifted. The next build compares its candidate with version {number}, and may ship it."


def _history_of(release: str) -> History:
    """Takes a release's name, or its folder."""
    name = Path(release).name
    shipped = [path.name for path in Path(paths.HISTORY).parent.glob("*")]
    if name not in shipped and name not in (names := read_settings(CONFIG_FILE, {}).get("releases") or {}):
        raise KilnError(f"{CONFIG_FILE}: has no release '{name}'. {nearest(name, names)}")
    return History(name)


def _rules(release: str, overrides: Overrides) -> Any:
    from edgekiln.commands.rules import read_rules

    kiln = read_rules(overrides)
    if release not in kiln.project.releases:
        raise KilnError(f"{CONFIG_FILE}: has no release '{release}'. {nearest(release, kiln.project.releases)}")
    return kiln


def _current_comparison(release: str, overrides: Overrides) -> Comparison:
    from edgekiln.pipeline.standing import is_built

    path = Path(paths.COMPARISON.format(release=release))
    if not is_built(_rules(release, overrides).rules.jobs_now(), path):
        raise KilnError(
            f"{path}: there is no candidate that is up to date and has passed its gate. Run snakemake, and give this "
            "command the same --config or --configfile."
        )
    return Comparison.load(path)


def _restore_now(release: str, overrides: Overrides) -> None:
    """Runs the one job that a build would run for it."""
    from edgekiln.store.dvc.tracking import track
    from edgekiln.store.running.execute import JOB_LOG, complete

    rules = _rules(release, overrides).rules
    JOB_LOG.parent.mkdir(exist_ok=True)
    complete(rules.jobs_now().job(paths.RELEASE.format(release=release)), lambda job: {"opened": job.build()})
    track(rules.jobs_now(), [])
