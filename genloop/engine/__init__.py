"""The one loop: prefill, decode, draft verification and batches."""
