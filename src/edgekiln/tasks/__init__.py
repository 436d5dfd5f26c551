"""Holds the tasks, each of which says what a kind of model computes and how that is scored. None knows a target."""
