"""ONNX files: converting a graph once, linking weights into it, and running it with onnxruntime."""
