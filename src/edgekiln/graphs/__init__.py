"""Captures a model as a graph of operators without weights, rewrites that graph, and replays it."""
