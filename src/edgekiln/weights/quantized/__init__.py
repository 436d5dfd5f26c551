"""Defines how quantized weights are rounded and stored. The search and every target share it."""
