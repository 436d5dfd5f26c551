"""Opens the host that a folder's host.json names."""

import runpy
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from edgekiln.errors import KilnError
from edgekiln.extras import naming_extras
from edgekiln.host.base import Host
from edgekiln.host.files import HOST_FILE, OWN_HOST, AnyHostFile
from edgekiln.host.runner import Runner
from edgekiln.registry import hosts


def host_class(folder: Path) -> type[Host]:
    """Loads it by name, so that neither a release nor a job's key depends on another task's host."""
    name = AnyHostFile.load(folder / HOST_FILE).host
    if name not in hosts():
        raise KilnError(f"{folder / HOST_FILE}: no installed task has the host '{name}'. Upgrade edgekiln.")
    with naming_extras():
        return resolve_name(hosts()[name])


def open_host(folder: Path, runner: Runner, *, truncate: bool, trust_code: bool = False, **partners: Any) -> Any:
    """`partners` are what some hosts work with: an `encoder`'s host, or a `server`."""
    own_class = AnyHostFile.load(folder / HOST_FILE).own_class
    if own_class and not trust_code:
        raise KilnError(
            f"{folder / OWN_HOST}: this release runs Python code of its own. If you trust it, pass trust_code=True, "
            "or --trust-code."
        )
    with naming_extras():
        kind: Any = runpy.run_path(str(folder / OWN_HOST))[own_class] if own_class else host_class(folder)
        return kind(folder, runner, truncate=truncate, **partners)
