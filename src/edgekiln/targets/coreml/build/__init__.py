"""Converts a graph to a Core ML program once, and links each checkpoint's weights into a package."""
