"""Turns PyTorch checkpoints into on-device artifacts, and measures each against the model it came from."""
