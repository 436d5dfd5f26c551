"""Joins config.yaml to the rules, and ends each build with its verdicts. It imports no ML library."""
