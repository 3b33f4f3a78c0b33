"""Text generation over ONNX decoders."""
