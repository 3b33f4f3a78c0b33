"""Runs short steps on genloop's own kernels, with the same weights and cache as onnxruntime."""
