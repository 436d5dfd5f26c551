"""Chooses, opens and averages checkpoints."""
