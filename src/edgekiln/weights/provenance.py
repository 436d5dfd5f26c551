"""Keeps the first import path of the classes that read provenance.json working."""

from edgekiln.host.provenance import Provenance, UsedAdapter, UsedCheckpoint

__all__ = ["Provenance", "UsedAdapter", "UsedCheckpoint"]
