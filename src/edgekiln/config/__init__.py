"""The typed model of config.yaml, and the paths of results. Imports no ML library."""
