"""Has Snakemake read the project's Snakefile, so that the commands follow the same rules as a build."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError, first_line
from edgekiln.pipeline.workflow import Kiln
from edgekiln.store.keys.code import WORKFLOW
from edgekiln.store.snakemake import read_snakefile

_PLACES = ("Snakefile", "snakefile", "workflow/Snakefile", "workflow/snakefile")


def read_rules(overrides: Mapping[str, Any] | None = None, *, users_too: bool = True) -> Kiln:
    own = next(filter(Path.is_file, map(Path, _PLACES)), None) if users_too else None
    snakefile, Kiln.latest = own or WORKFLOW / "Snakefile", None
    try:
        read_snakefile(snakefile, overrides or {})
    except KilnError:
        raise
    except Exception as error:
        raise KilnError(f"{snakefile}: cannot be read ({first_line(error)}). `snakemake -n` says more.") from error
    if Kiln.latest is None:
        return read_rules(overrides, users_too=False)
    return Kiln.latest
