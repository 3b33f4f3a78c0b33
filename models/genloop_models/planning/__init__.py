"""Prepares a model package to run, by analysing and rewriting its ONNX graphs.

The result is a `Plan`, a description of how to call the graphs and manage the KV cache.
"""
