"""Holds what the hosts that take text share: tokenizers and chat templates."""
