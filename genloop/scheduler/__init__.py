"""Schedules requests into engine steps, and turns the predictions into generated text."""
