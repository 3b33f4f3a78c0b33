"""Runs model steps on onnxruntime, using I/O binding and GPU graph capture."""
