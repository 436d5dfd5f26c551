"""The jobs that make each target's artifacts of a graph."""
