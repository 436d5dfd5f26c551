"""Keeps the first import path of the classes that read quantization results working."""

from edgekiln.weights.treatments import Decisions, Layer, Sensitivity

__all__ = ["Decisions", "Layer", "Sensitivity"]
