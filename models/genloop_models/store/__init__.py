"""Keeping files safely: conversions in the cache folder, and the weights of a loaded model."""
