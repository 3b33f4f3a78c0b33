"""Reads llama.cpp's GGUF files as if they were transformers checkpoints.

Finding a cached conversion needs only `parts.py`. The other modules depend on the `gguf` library.
"""
