"""Turns prompts into token ids, and generated tokens into text, reasoning and tool calls.

`codec` is the entry point. `templates/` renders prompts, while `reader` and `markup` parse
completions. Both directions use `tool_calls/` and `tokenizer`.

In these modules, a token's "spelling" is its string, such as `<think>`, and a "control token" is a
special token. The module `markers` defines the terms "marker" and "marked text".
"""
