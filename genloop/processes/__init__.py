"""Runs functions in worker processes, which may crash, hang, or load any library."""
