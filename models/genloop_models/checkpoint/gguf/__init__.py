"""Reads llama.cpp's GGUF files as if they were transformers checkpoints."""
