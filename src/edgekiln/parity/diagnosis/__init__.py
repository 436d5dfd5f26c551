"""Finds the stage and the module in which an artifact goes wrong, and the remedy."""
