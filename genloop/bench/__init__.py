"""Benchmarks with benchmark_e2e.py's columns, beside onnxruntime-genai if asked."""
