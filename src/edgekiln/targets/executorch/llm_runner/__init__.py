"""Builds a causal model as the files that ExecuTorch's LLM runner loads."""
