"""Implements `edgekiln gc`, which drops earlier results from the cache and keeps every shipped version."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from edgekiln.config import paths
from edgekiln.config.load import CONFIG_FILE
from edgekiln.errors import KilnError
from edgekiln.release.history.log import LOG
from edgekiln.release.history.version import Version
from edgekiln.store.atomic import remove
from edgekiln.store.cache import Cache, dvc_root
from edgekiln.store.dvc.stages import committed_records
from edgekiln.store.hashes import STATE, size_of
from edgekiln.store.job import RESULTS
from edgekiln.store.keys.records import all_records, last_records

_ANSWERS = STATE / "references"


def collect(*, dry_run: bool) -> str:
    """It deletes only what a job of this project wrote, so never a checkpoint or other data of the user's."""
    if not (CONFIG_FILE.exists() or STATE.exists()):
        raise KilnError(f"{CONFIG_FILE}: is not here. Run this in a project.")
    cache, root = Cache.of_project(), dvc_root()
    if not cache.folder.resolve().is_relative_to(root or Path.cwd()):
        raise KilnError(f"{cache.folder}: may hold other projects' shipped versions too. Use `dvc gc --projects`.")

    def objects(hashes: Iterable[str]) -> set[str]:
        return {part for md5 in hashes for part in cache.parts(md5)}

    records, current = all_records(), [*committed_records().values(), *last_records().values()]
    written = objects(content.md5 for record in records for content in record.outputs.values())
    read = (content for record in records for content in record.inputs.values())
    kept = objects(content.md5 for content in read if not Path(content.path).is_relative_to(RESULTS))
    kept |= objects(content.md5 for record in current for content in record.outputs.values())
    shipped = list(_shipped(root or Path.cwd()))
    kept |= objects(shipped) | objects(_tracked(root) if root else ())
    freed = sum(map(cache.size, written - kept)) + (size_of(_ANSWERS) if _ANSWERS.exists() else 0)
    if not dry_run:
        for md5 in written - kept:
            cache.discard(md5)
        remove(_ANSWERS)
    start = "Would free" if dry_run else "Freed"
    return f"{start} {freed / 1e6:.1f} MB. The current results, your data and {len(shipped)} shipped versions stay."


def _shipped(root: Path) -> Iterator[str]:
    """Goes by the records and not by the logs, so it also finds those of another project in this repository."""
    for path in root.glob(f"**/{paths.HISTORY.format(release='*')}/*.json"):
        if (path.parent / LOG).exists() and (folder := Version.load(path).folder):
            yield folder.md5


def _tracked(root: Path) -> Iterator[str]:
    """Lists what DVC needs for the working tree, and for the tip of each branch and tag."""
    from dvc.repo import Repo

    with Repo(str(root)) as repo:
        has_git = not repo.config["core"].get("no_scm")
        for used in repo.used_objs(all_branches=has_git, all_tags=has_git, force=True).values():
            yield from (each.value for each in used)
