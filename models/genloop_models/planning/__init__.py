"""Prepares a model package to run, by analysing and rewriting its ONNX graphs.

The result is a `Plan`, which describes the graphs' inputs, outputs and KV cache layout.
"""
