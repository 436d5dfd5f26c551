"""Lowers graphs to an ExecuTorch program once, and links each checkpoint's weights into it."""
