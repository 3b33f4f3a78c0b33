"""Runs the model's forward calls, on onnxruntime (`ort`) or on genloop's own kernels (`fused`)."""
