"""Rounds a language model to 4 and 8 bits, once for all targets."""
