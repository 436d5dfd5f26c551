"""Keeps the first import path of the classes that read a release working."""

from edgekiln.host.manifest import Manifest, Receipt, ShippedGraph

__all__ = ["Manifest", "Receipt", "ShippedGraph"]
