"""Writes typed functions as ONNX, and has Qualcomm's compiler make context binaries of them."""
