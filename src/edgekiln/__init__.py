"""From PyTorch checkpoints to on-device artifacts that are proven to match the model."""
