"""A server over one model, with OpenAI's and Anthropic's APIs."""
