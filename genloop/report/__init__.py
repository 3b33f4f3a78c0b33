"""Builds a report of how a model runs on a machine, with private details removed."""
