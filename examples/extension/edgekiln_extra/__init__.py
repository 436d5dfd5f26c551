"""Adds a task and a target to edgekiln. docs/extending.md walks through it."""

from edgekiln.registry import TaskEntry

FRAME_TAGGER = TaskEntry("edgekiln_extra.task:FrameTagger")
