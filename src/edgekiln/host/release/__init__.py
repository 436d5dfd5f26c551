"""Reads a release's own files: its manifest, checksums, provenance and golden calls."""
