"""Holds a module for each task's host, with the settings that it reads from host.json."""
