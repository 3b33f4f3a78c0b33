"""Benchmarks with benchmark_e2e.py's columns, and comparisons of builds, options or runtimes.

An arm is one setup to measure, and a shape is a batch size with a prompt and an answer length. A
sweep measures each arm at each shape. The timed runs are split into rounds, and in each round an
arm gets a new process. Read `sweep.py` first, and `comparison.py` for how results are judged.
"""
