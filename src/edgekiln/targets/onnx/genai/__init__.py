"""Builds a causal model as the folder that onnxruntime-genai loads."""
