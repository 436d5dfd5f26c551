"""ExecuTorch programs: lowering, and running them on the real runtime."""
