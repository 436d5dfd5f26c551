"""Defines and reads config.yaml, and names the paths of results. It imports no ML library."""
