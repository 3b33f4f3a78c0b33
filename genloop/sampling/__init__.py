"""Chooses the next token from logits: options, penalties, constraints and the random draw."""
