"""Batch jobs: JSONL in and out, here or on a Ray cluster."""
