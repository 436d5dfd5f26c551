"""Workarounds, one module per library. Each has a test that shows it is still needed."""
