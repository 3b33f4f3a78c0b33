"""Reads weights from safetensors, compressed-tensors, GGUF, LoRA adapter and ONNX files."""
