"""Implements task `whisper`."""
