"""Static graphs without weights: capture, rewrites and replay."""
