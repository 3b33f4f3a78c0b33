"""Rewrites that adapt a graph to what one provider can run."""
