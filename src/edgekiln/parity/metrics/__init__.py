"""Compares arrays, and pools the comparisons into metrics. All here is pure."""
