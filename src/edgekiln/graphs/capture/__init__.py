"""Captures a model as a graph: a static one on real values, or a dynamic one with torch.export."""
