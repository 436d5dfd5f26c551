"""Attaches adapters to a model, and merges them into plain weights."""
