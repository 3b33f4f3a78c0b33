"""Rewrites that add an output to a graph."""
