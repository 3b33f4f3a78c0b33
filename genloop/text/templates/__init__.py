"""Renders messages and tools through a model's chat template.

To "probe" a template is to render a made-up conversation, and see what the template does with it.
"""
