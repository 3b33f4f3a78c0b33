"""Builds the ONNX graphs of a converted model."""
