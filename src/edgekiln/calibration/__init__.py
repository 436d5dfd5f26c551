"""Activation ranges, and the scales decided from them."""
