"""Tools, given as JSON schemas or Python functions, in the OpenAI form that templates expect."""

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from genloop.text.dialects import Dialect
from genloop.text.template import Message
from genloop_models.errors import ArgumentError

MAX_TOOLS = 512
MAX_JSON_DEPTH = 100

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_JSON_TYPES |= {list: "array", tuple: "array", set: "array", Sequence: "array"}
_JSON_TYPES |= {dict: "object", Mapping: "object"}
_SECTION = re.compile(r"^(Args|Arguments|Parameters|Returns|Raises|Yields):\s*$", re.M)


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
    """From its signature, and its docstring with any Google-style `Args:` section."""
    name = getattr(function, "__name__", type(function).__name__)
    try:
        parameters = inspect.signature(function, eval_str=True).parameters.values()
    except (NameError, TypeError, ValueError) as cause:
        raise ArgumentError(f"The signature of the tool {name} cannot be read: {cause}.") from None
    summary, *sections = _SECTION.split(inspect.getdoc(function) or "")
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    properties = {}
    for parameter in named:
        properties[parameter.name] = _schema(parameter.annotation, f"{name}({parameter.name})")
        pattern = rf"^([ \t]+){parameter.name}(?: \(.*?\))?:(.*(?:\n\1[ \t]+.*)*)"
        if note := re.search(pattern, "".join(sections[1:2]), re.M):
            properties[parameter.name]["description"] = " ".join(note[2].split())
    required = [parameter.name for parameter in named if parameter.default is parameter.empty]
    schema = {"type": "object", "properties": properties, "required": required}
    return {"name": name, "description": summary.strip(), "parameters": schema}


def _schema(kind: Any, where: str) -> Message:
    """Always with one `type`, which Gemma-4's template needs."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind in (inspect.Parameter.empty, Any):
        return {"type": "string"}
    if origin is typing.Annotated:
        notes = [note for note in arguments[1:] if isinstance(note, str)]
        return _schema(arguments[0], where) | ({"description": notes[0]} if notes else {})
    if origin in (typing.Union, types.UnionType):
        options = [_schema(option, where) for option in arguments if option is not type(None)]
        schema = options[0] if len(options) == 1 else {"type": options[0]["type"], "anyOf": options}
        return schema | ({"nullable": True} if len(options) < len(arguments) else {})
    if origin is Literal or (isinstance(kind, type) and issubclass(kind, enum.Enum)):
        values = list(arguments) or [member.value for member in kind]
        return _schema(type(values[0]), where) | {"enum": values}
    if hasattr(kind, "model_json_schema"):
        return dict(kind.model_json_schema())
    if origin not in _JSON_TYPES:
        raise ArgumentError(
            f"The type of {where}, {kind}, has no JSON form. Give the tool's schema."
        )
    has_items = _JSON_TYPES[origin] == "array" and arguments
    return {"type": _JSON_TYPES[origin]} | (
        {"items": _schema(arguments[0], where)} if has_items else {}
    )
