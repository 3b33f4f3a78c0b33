"""Rewrites that work around what a provider lacks or gets wrong."""
