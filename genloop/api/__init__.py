"""The public classes and functions: models, streams, chats and generators."""
