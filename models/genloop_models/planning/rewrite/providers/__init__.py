"""Edits ONNX graphs to avoid an onnxruntime execution provider's bugs and missing features."""
