"""Runtimes. A target builds and runs tensors-in, tensors-out functions, and knows no task."""
