"""Translates between genloop and the HTTP APIs of OpenAI, Anthropic and vLLM."""
