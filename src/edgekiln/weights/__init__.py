"""Reads, selects, averages, merges and rounds weights."""
