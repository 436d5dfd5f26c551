"""Builds context binaries for Qualcomm's NPU, wrapped in ONNX, and runs them."""
