"""Reads llama.cpp's GGUF files as checkpoints, with the names and settings of transformers.

Only `parts.py` is needed to find a cached conversion. The rest imports the `gguf` library.
"""
