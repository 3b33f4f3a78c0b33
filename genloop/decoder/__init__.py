"""One forward call. `Decoder` sends it to onnxruntime (`ort`) or to genloop's kernels (`fused`)."""
