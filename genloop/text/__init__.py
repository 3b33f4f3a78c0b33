"""Text in and out: tokens, chat templates, and reading what a model writes."""
