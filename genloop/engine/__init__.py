"""Decides each step's work, runs it, and keeps each sequence's tokens and cache."""
