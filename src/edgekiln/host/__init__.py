"""Holds the host: the code that prepares a release's inputs and reads its outputs. It imports no model code."""

from os import PathLike
from typing import Any


def load(release_dir: str | PathLike[str], graph: str | None = None, *, trust_code: bool = False) -> Any:
    """Opens a release with its task's host.

    Name the `graph` if the release has several; `trust_code` runs its own host.
    """
    # By name: jobs import the file formats in this package, and must not depend on the hosts.
    from importlib import import_module

    return import_module("edgekiln.host.release.opening").open_release(release_dir, graph, trust_code=trust_code)
