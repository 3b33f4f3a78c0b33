"""An HTTP server for one model, with OpenAI's and Anthropic's APIs."""
