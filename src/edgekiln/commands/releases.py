"""Finding the release that a command is given, and getting its runtime ready."""

import logging
from pathlib import Path

from edgekiln.compat.coremltools import import_lightly
from edgekiln.config.paths import RELEASE
from edgekiln.errors import KilnError, nearest
from edgekiln.extras import naming_extras
from edgekiln.release.manifest import Manifest


def release_folder(name: str) -> Path:
    for folder in (Path(RELEASE.format(release=name)), Path(name)):
        if folder.is_dir():
            return folder
    names = [path.name for path in Path(RELEASE).parent.glob("*")]
    hint = nearest(Path(name).name, names) if names else "Build one with snakemake."
    raise KilnError(f"{name}: is neither a folder nor a built release. {hint}")


def prepare_runtime(folder: Path) -> None:
    """coremltools warns at import about other frameworks, and about not being on a Mac."""
    if Manifest.of(folder).target == "coreml":
        logging.getLogger("coremltools").setLevel(logging.ERROR)
        with naming_extras():
            import_lightly(torch=False)
