"""Benchmarks models, and compares builds, options or runtimes.

The results have the columns of onnxruntime-genai's benchmark_e2e.py.

An arm is one configuration to measure. A shape is a batch size, a prompt length and a generation
length. A sweep measures each arm at each shape. The timed runs are split into rounds, and each
round gives each arm a new process. Read `sweep.py` first, and `comparison.py` for how results are
judged.
"""
