"""Tools to read, match patterns in and edit ONNX graphs. They import onnx, which is slow."""
