"""Holds the names that the converter, the linker and the runner agree on."""

WEIGHT = "weight:"  # Starts the name of an input that the linker replaces by the model's tensor of that name.
MAX_LENGTH = "edgekiln.max_length"
OLDEST_RUNTIME = "edgekiln.oldest_runtime"  # Another key of the metadata.
