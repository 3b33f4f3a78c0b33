"""Execution providers: what each can run, finding them, sessions and device memory."""
