"""Tools, given as JSON schemas or Python functions, in the OpenAI form that templates expect."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from genloop.text.dialects import Dialect
from genloop.text.template import Message
from genloop_models.errors import ArgumentError

MAX_TOOLS = 512
MAX_JSON_DEPTH = 100


def tool_schemas(tools: object) -> list[Message]:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise ArgumentError(f"tools must be a list of up to {MAX_TOOLS} schemas or functions.")
    schemas = []
    for index, tool in enumerate(tools):
        function = _describe(tool) if callable(tool) else tool
        function = function.get("function", function) if isinstance(function, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if not (function and name and isinstance(name, str)):
            raise ArgumentError(f"tools[{index}] must be a function, or a schema with a name.")
        if not isinstance(function.get("parameters") or {}, Mapping):
            raise ArgumentError(f"The parameters of tools[{index}] must be a JSON schema object.")
        schemas.append({"type": "function", "function": json_copy(function, f"tools[{index}]")})
    return schemas


def json_copy(value: object, what: str) -> Any:
    try:
        copy = json.loads(json.dumps(value, allow_nan=False, default=_as_dict))
    except (TypeError, ValueError, RecursionError) as cause:
        raise ArgumentError(f"{what} must hold only JSON values: {cause}.") from None
    level = [copy]
    for _ in range(MAX_JSON_DEPTH + 1):
        level = [item for outer in level for item in _items(outer)]
        if not level:
            return copy
    raise ArgumentError(f"{what} is nested too deeply; the limit is {MAX_JSON_DEPTH} levels.")


def _items(value: object) -> Iterable[object]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it has a {type(value).__name__}")
    return dict(value)


def spell_out_tools(
    messages: list[Message], tools: list[Message], dialect: Dialect
) -> list[Message]:
    """For a template that knows nothing of tools: declarations, calls and replies as plain text."""

    def call_text(name: str, arguments: dict[str, Any]) -> str:
        return dialect.call_open + dialect.write_call(name, arguments) + dialect.call_close

    def joined(content: Any, text: str) -> Any:
        if isinstance(content, list):
            return [*content, {"type": "text", "text": text}]
        return f"{content}\n\n{text}" if content else text

    spelt = []
    for message in messages:
        role, content = message["role"], message["content"]
        for function in (call["function"] for call in message.get("tool_calls", ())):
            content = joined(content, call_text(function["name"], function["arguments"]))
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        spelt.append({**message, "role": role, "content": content})
        spelt[-1].pop("tool_calls", None)
    if tools:
        lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
        example = call_text("NAME", {"ARGUMENT": "VALUE"})
        guide = "\n".join(["You can call these tools:", *lines, "To call one, write:", example])
        system = spelt.pop(0) if spelt[0]["role"] == "system" else {"role": "system", "content": ""}
        spelt.insert(0, {**system, "content": joined(system["content"], guide)})
    return spelt


def _describe(function: Callable[..., Any]) -> Message:
    from genloop.text.functions import describe  # Pydantic is slow to import.

    return describe(function)
