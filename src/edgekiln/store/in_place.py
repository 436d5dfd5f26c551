"""Stops Snakemake from deleting a job's outputs, as it would before the job starts and again if it fails.

A job replaces each output in one step, so the earlier one can stay until then, and outlives any kill.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def mark_as_updated(rule: Any) -> None:
    for output in rule.output:
        output.set_flags(output.flags | {"update": True})


def skip_backups(persistence: Any, is_ours: Callable[[Path], object]) -> None:
    """Snakemake copies an `update` output aside and, after a failure, copies it back. Neither is needed, or atomic."""
    backup, restore = persistence.backup_output, persistence.restore_output
    persistence.backup_output = lambda path: None if is_ours(path) else backup(path)
    persistence.restore_output = lambda path: True if is_ours(path) else restore(path)
