"""Translates a rewritten ONNX graph into a step program, which genloop's fused kernels run."""
