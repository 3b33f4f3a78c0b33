"""onnxruntime's execution providers: their capabilities, devices, sessions and memory."""
