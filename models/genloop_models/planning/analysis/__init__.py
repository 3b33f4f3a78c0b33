"""Analyses a decoder's ONNX graph, to identify the inputs and how the KV cache is used."""
