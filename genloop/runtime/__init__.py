"""Builds a loaded model's parts: its sessions, engine, prompt encoder and saved state."""
