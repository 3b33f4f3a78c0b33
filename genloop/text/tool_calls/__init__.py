"""Declares tools, and reads and writes calls to them in each model family's dialect."""
