"""Checks a provider's logits, and the fused kernels', against a reference."""
