"""Calibrates the range of each tensor, and chooses the type of each operator."""
