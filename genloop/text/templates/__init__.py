"""Renders messages and tools through a model's chat template."""
