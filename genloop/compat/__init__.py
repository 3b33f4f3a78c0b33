"""Implements other runtimes' interfaces on top of genloop."""
