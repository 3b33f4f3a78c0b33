"""Rewrites graphs as a model loads. Each rewrite applies only where its whole pattern matches."""
