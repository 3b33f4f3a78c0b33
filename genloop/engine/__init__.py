"""The generation loop: scheduling and running steps, and keeping each sequence's state."""
