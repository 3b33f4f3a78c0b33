"""Benchmarks with benchmark_e2e.py's columns, and comparisons between builds, options or runtimes.

A sweep measures each arm at each shape. Every measurement is repeated in rounds, and in each round
an arm gets a new process. Read `sweep.py` first, and `comparison.py` for what becomes of results.
"""
