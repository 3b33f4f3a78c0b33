"""Runs batch jobs, with JSONL in and out, on this machine or on a Ray cluster."""
