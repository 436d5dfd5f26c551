"""Converts a graph to ONNX once, and links each checkpoint's weights into it."""
