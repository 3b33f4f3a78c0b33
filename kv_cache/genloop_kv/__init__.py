"""The KV-cache manager."""
