"""Readers of model weights: safetensors, compressed-tensors, GGUF, LoRA adapters and exports."""
