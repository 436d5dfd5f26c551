"""Holds the metrics and gates that the speech tasks share. It is no task itself."""
