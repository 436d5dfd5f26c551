"""Holds what the tasks that generate share. It is no task itself."""
