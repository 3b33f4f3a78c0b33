"""Rewrites ONNX graphs as a model loads.

A rewrite applies only where the graph matches the rewrite's whole pattern.
"""
