"""From logits to a token: options, penalties, constraints and the draw."""
