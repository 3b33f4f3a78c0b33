"""Runs a step on onnxruntime: binding its buffers, and capturing it for replay."""
