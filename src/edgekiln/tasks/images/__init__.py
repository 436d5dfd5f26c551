"""Implements the tasks `image-classifier` and `image-encoder`."""
