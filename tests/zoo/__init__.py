"""Measures which models and operators get a right release. `make zoo` runs it, and writes docs/support.md."""
