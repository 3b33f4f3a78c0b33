"""Validates tools, given as JSON schemas or Python functions, and the options for their use."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from genloop.text.tool_calls.schemas import Schema
from genloop_models.errors import ArgumentError

MAX_TOOLS = 512
MAX_JSON_DEPTH = 100

_MODES = ("auto", "none", "required")
_OTHER_NAMES_OF_PARAMETERS = ("input_schema", "inputSchema")  # Anthropic's, and MCP's.


@dataclass(frozen=True)
class ToolPolicy:
    """Which tools the model may call, whether it must call one, and whether it may call several."""

    declared: Sequence[Schema] = ()  # The tools that the prompt describes.
    allowed: Mapping[str, Schema] = field(default_factory=dict)  # Callable functions, by name.
    is_restricted: bool = False  # A call to any other tool is text, however well it is formed.
    is_required: bool = False
    is_single_call: bool = False  # The completion ends at its first call.

    @classmethod
    def from_options(
        cls, tools: Sequence[Schema], choice: str | Schema, is_parallel: bool
    ) -> "ToolPolicy":
        """Work out which tools the model may call, whether it must call one, and how many times.

        `choice` is a validated OpenAI `tool_choice`. Without `is_parallel`, the limit is one call.
        """
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        is_single = not is_parallel
        if isinstance(choice, str):
            mode, names = choice, [] if choice == "none" else list(functions)
        elif choice["type"] == "function":
            mode, names, is_single = "required", [choice["function"]["name"]], True
        else:
            mode = choice["allowed_tools"]["mode"]
            names = [tool["function"]["name"] for tool in choice["allowed_tools"]["tools"]]
        if unknown := [name for name in names if name not in functions]:
            raise ArgumentError(
                f"tool_choice must be auto, none, required, or name one of the tools. "
                f"{unknown[0]!r:.60} is not among them: {', '.join(functions) or 'none':.200}."
            )
        if mode == "required" and not names:
            raise ArgumentError("tool_choice requires a call, but there are no tools to call.")
        allowed = {name: functions[name] for name in names}
        # A grammar keeps a required call among the allowed tools, so the prompt need not change.
        declared = [t for t in tools if mode == "required" or t["function"]["name"] in allowed]
        return cls(declared, allowed, choice != "auto", mode == "required", is_single)


def normalise_tool_choice(choice: object) -> str | Schema:
    """Validate `tool_choice`, and return it in the form of OpenAI's chat completions."""
    if isinstance(choice, str) and choice in _MODES:
        return choice
    if not (isinstance(choice, Mapping) and choice.get("type") == "allowed_tools"):
        return _named_function(choice)
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": list(tools) | tuple(tools)}:
            named = [_named_function(tool) for tool in tools]
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}
    raise ArgumentError("allowed_tools in tool_choice needs a mode, auto or required, and tools.")


def _named_function(tool: object) -> Schema:
    match getattr(tool, "__name__", tool):
        case (
            str(name)
            | {"function": {"name": str(name)}}
            | {"custom": {"name": str(name)}}
            | {"name": str(name)}
        ):
            return {"type": "function", "function": {"name": name}}
    raise ArgumentError(
        f"tool_choice must be auto, none, required, or name one of the tools, not {tool!r:.60}."
    )


def tool_schemas(tools: object) -> list[Schema]:
    """Validate tools, and return each as a schema in the form of OpenAI's chat completions."""
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise ArgumentError(f"tools must be a list of up to {MAX_TOOLS} schemas or functions.")
    schemas = []
    for index, tool in enumerate(tools):
        function = _function_schema(tool) if callable(tool) else tool
        function = function.get("function", function) if isinstance(function, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if not (function and name and isinstance(name, str)):
            raise ArgumentError(f"tools[{index}] must be a function, or a schema with a name.")
        if "parameters" not in function:
            function = {
                "parameters" if key in _OTHER_NAMES_OF_PARAMETERS else key: value
                for key, value in function.items()
            }
        if not isinstance(function.get("parameters") or {}, Mapping):
            raise ArgumentError(f"The parameters of tools[{index}] must be a JSON schema object.")
        schemas.append({"type": "function", "function": json_copy(function, f"tools[{index}]")})
    return schemas


def json_copy(value: object, field_path: str) -> Any:
    """Deep-copy a value by converting it to JSON and back.

    Raise ArgumentError if the value cannot be written as JSON, or is nested too deeply.
    `field_path`, such as "tools[0]", names the value in the error message.
    """
    try:
        copy = json.loads(json.dumps(value, allow_nan=False, default=_as_json))
    except (TypeError, ValueError, RecursionError) as cause:
        raise ArgumentError(f"{field_path} must hold only JSON values: {cause}.") from None
    level = [copy]
    for _ in range(MAX_JSON_DEPTH + 1):
        level = [item for outer in level for item in _items(outer)]
        if not level:
            return copy
    raise ArgumentError(f"{field_path} is nested too deeply; the limit is {MAX_JSON_DEPTH} levels.")


def _items(value: object) -> Iterable[object]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _as_json(value: Any) -> Any:
    """Convert a mapping, a dataclass such as `ToolCall`, or a Pydantic model to a dict."""
    if isinstance(value, Mapping):
        return dict(value)
    if not isinstance(value, type):
        if is_dataclass(value):
            return {member.name: getattr(value, member.name) for member in fields(value)}
        if hasattr(value, "model_dump"):
            return value.model_dump(mode="json")
    raise TypeError(f"it has a {type(value).__name__}")


def _function_schema(function: Callable[..., Any]) -> Schema:
    from genloop.text.tool_calls.functions import function_schema  # Pydantic is slow to import.

    return function_schema(function)
