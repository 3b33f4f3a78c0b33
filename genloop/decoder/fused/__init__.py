"""Runs steps of few tokens, such as decode steps, on genloop's fused GPU kernels.

The kernels use the same weights and KV cache as onnxruntime.
"""
