"""Measures how large a model's activations get, and decides the scales that keep them within fp16."""
