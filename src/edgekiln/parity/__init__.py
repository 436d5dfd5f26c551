"""Measures parity, which is how closely an artifact follows the model, and judges it against the gates."""
