"""Decodes images and audio clips, and prepares them as a model's encoders expect."""
