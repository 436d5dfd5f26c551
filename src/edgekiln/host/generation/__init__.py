"""Holds what the hosts that generate share: the decode loop, its caches and its rules."""
