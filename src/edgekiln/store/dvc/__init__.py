"""Reads and writes DVC's files, and gets earlier states of a project back."""
