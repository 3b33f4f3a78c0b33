"""Tools for reading, matching and editing ONNX graphs.

These modules import onnx, and that import is slow.
"""
