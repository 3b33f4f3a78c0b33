"""Reads llama.cpp's GGUF files as if they were transformers checkpoints.

`parts.py` avoids importing the `gguf` library, so that finding a cached conversion is quick.
"""
