"""Holds a folder for each target, which builds artifacts for one runtime and runs them. None knows a task."""
