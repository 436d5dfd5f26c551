"""Finds the release that a command is given, and gets its runtime ready."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgekiln.config.paths import RELEASE
from edgekiln.errors import KilnError, nearest
from edgekiln.extras import naming_extras
from edgekiln.host.release.manifest import Manifest
from edgekiln.registry import target_named


def release_folder(name: str) -> Path:
    for folder in (Path(RELEASE.format(release=name)), Path(name)):
        if folder.is_dir():
            return folder
    names = [path.name for path in Path(RELEASE).parent.glob("*")]
    hint = nearest(Path(name).name, names) if names else "Build one with snakemake."
    raise KilnError(f"{name}: is neither a folder nor a built release. {hint}")


def result_named(target: str) -> str:
    """A bare name stands for that release's folder."""
    return target if len(Path(target).parts) > 1 else RELEASE.format(release=Path(target).name)


def prepare_runtime(folder: Path) -> None:
    with naming_extras(), quietly():
        target_named(Manifest.of(folder).target).prepare_process()


@contextmanager
def quietly() -> Iterator[None]:
    """Converters warn at import about other frameworks, and about the machine that they are on."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
