"""Translates each protocol's requests to a `Call`, and chunks and results to its replies."""
