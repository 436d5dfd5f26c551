"""Lowers graphs to ExecuTorch programs, and runs them on the real runtime."""
