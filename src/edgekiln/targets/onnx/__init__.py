"""Builds ONNX files by converting once and linking each checkpoint's weights, and runs them."""
