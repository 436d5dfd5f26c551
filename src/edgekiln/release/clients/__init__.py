"""Holds what edgekiln knows of the libraries in clients/: how an app uses them, and how to run and gate one."""
