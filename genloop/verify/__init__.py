"""Checks the logits from a provider, or from genloop's fused kernels, against a reference."""
