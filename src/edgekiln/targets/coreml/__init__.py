"""Core ML: convert once, link weights per checkpoint, run the saved package."""
