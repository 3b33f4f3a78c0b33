"""Rounds a checkpoint's weights to 4 or 8 bits."""
