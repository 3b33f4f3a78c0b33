"""Finds the model that a path or a Hub id names, and downloads or converts it if need be."""
