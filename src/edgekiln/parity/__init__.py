"""Measuring an artifact against the model, and the gate on the measurements."""
