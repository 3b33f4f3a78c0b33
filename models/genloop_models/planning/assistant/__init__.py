"""Builds the ONNX graph that drafts one token with Gemma 4's assistant draft model."""
