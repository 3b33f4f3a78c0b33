"""Translates an ONNX graph into a `StepProgram`, the input of genloop's fused kernels.

A step program lists the vector operations for one token. The translation is called *lowering*.
"""
