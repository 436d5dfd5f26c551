"""Runs the trials through the model and through the artifact."""
