"""Rewrites attention so that the KV cache is bounded and is updated in place."""
