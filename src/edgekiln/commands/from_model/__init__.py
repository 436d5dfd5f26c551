"""Implements `edgekiln init --model`."""
