"""Reading packages, analysing and rewriting graphs, and converting checkpoints. Internal."""
