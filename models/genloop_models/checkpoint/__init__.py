"""Readers of the files that a model's weights come in."""
