"""Chooses each layer's treatment in the int8 and palette recipes."""
