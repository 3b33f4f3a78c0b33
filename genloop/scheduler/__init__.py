"""Turns requests into engine steps, and the steps' predictions into answers."""
