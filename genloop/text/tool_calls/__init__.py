"""Handles tool schemas, and the syntax in which each model family writes tool calls."""
