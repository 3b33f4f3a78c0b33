"""Rewrites that compute the same result with less work."""
