"""Turns prompts into token ids, and generated tokens into text, reasoning and tool calls.

`codec` is the way in. Below it, `templates/` renders prompts, `reader` and `markup` parse answers,
and both use `tool_calls/` and `tokenizer`. A token's "spelling" is its string, such as `<think>`.
`markers` defines "marker" and "marked text".
"""
