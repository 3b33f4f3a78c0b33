"""Turns an input line of a batch job into a prompt and generation options."""

import difflib
from collections.abc import Mapping
from typing import Any

from genloop import ArgumentError, GenerationOptions
from genloop.text.messages import role_of

Fields = dict[str, Any]

ALIASES = {
    "custom_id": "id",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "max_completion_tokens": "max_new_tokens",
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "system_prompt": "system",
}
_OPTIONS = tuple(GenerationOptions.__annotations__)
_NON_OPTION_KEYS = ("id", "prompt", "messages", "system", "response_format")
_CONSTRAINTS = ("json_schema", "regex", "grammar")
# These keys affect the completion in other APIs, so they are not ignored but refused, with advice.
_REFUSED_KEYS = {
    "add_generation_prompt": "Put it in chat_template_kwargs",
    "documents": "Put them in the prompt",
    "functions": "Use tools",
    "guided_choice": "Use regex",
    "guided_grammar": "Use grammar",
    "instructions": "Use system",
    "max_output_tokens": "Use max_new_tokens",
    "n": "Give each answer a line of its own",
    "reasoning_effort": "Use thinking",
    "stop_sequences": "Use stop",
    "structured_outputs": "Use json_schema, regex or grammar",
    "top_logprobs": "Give the number as logprobs",
}


def is_ignored_key(key: str) -> bool:
    """Return whether to ignore a key in a batch job's input line.

    An unknown key such as "source" is ignored. A likely misspelling of a generation option, such as
    "temprature", is not ignored, so that validation reports it as an error.
    """
    is_known = key in (*_NON_OPTION_KEYS, *_REFUSED_KEYS, *_OPTIONS)
    return not is_known and not difflib.get_close_matches(key, _OPTIONS, 1, 0.85)


def prompt_and_options(fields: Fields, defaults: Mapping[str, Any]) -> tuple[Any, Fields]:
    """Return an input line's prompt and options. The line's options override `defaults`."""
    if ("prompt" in fields) == ("messages" in fields):
        raise ArgumentError('It needs exactly one of "prompt" and "messages".')
    line_options = {
        k: v for k, v in fields.items() if k not in _NON_OPTION_KEYS and not is_ignored_key(k)
    }
    if line_options.get("n") == 1:
        del line_options["n"]
    if refused := [key for key in line_options if key in _REFUSED_KEYS]:
        raise ArgumentError(f'"{refused[0]}" is not an option. {_REFUSED_KEYS[refused[0]]}.')
    has_format = not line_options.keys().isdisjoint(_CONSTRAINTS)
    if "response_format" in fields and (schema := _schema_of(fields["response_format"])):
        if has_format:
            raise ArgumentError(f"Give only one of response_format, {', '.join(_CONSTRAINTS)}.")
        line_options |= schema
    if has_format or "response_format" in fields:
        defaults = {name: value for name, value in defaults.items() if name not in _CONSTRAINTS}
    options = {**defaults, **line_options}
    prompt, system = fields.get("prompt", fields.get("messages")), fields.get("system", "")
    return _prepend_system_prompt(prompt, system, bool(options.get("raw"))), options


def _schema_of(response_format: object) -> Fields:
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": schema}
        case {"type": "json_object"} | {"type": "json_schema", "json_schema": dict()}:
            return {"json_schema": {"type": "object"}}
        case {"type": "text"}:
            return {}
    raise ArgumentError(
        'response_format must have the "type" text, json_object, or json_schema with its schema.'
    )


def _prepend_system_prompt(prompt: Any, system: Any, is_raw: bool) -> Any:
    if system == "":
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if is_raw or not (isinstance(messages, list) and messages and role_of(messages[0])):
        raise ArgumentError('"system" needs the chat template, which raw and token ids leave out.')
    if role_of(messages[0]) == "system":
        raise ArgumentError('It has both "system" and a system message. Give only one.')
    return [{"role": "system", "content": system}, *messages]
