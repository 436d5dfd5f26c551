"""Implements the `edgekiln` command, with one module for each subcommand."""
