"""Converts the tools in an OpenAI request to plain function definitions for the model.

An OpenAI custom tool takes free text, so it becomes a function with one string parameter. A tool in
a namespace gets the namespace's name as a prefix. `Toolbox` converts the model's tool calls back to
the form that the client declared.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from genloop.results import ToolCall
from genloop.server.interface import Body
from genloop.server.protocols.envelope import FailFastList, RequestPart, VendorOnly, or_vendor_only
from genloop.server.protocols.writing import arguments_text
from genloop.text.tool_calls.tools import MAX_TOOLS
from genloop_models.errors import ArgumentError

_INPUT = "input"  # The one parameter of a custom tool.


class _NamedTool(RequestPart):
    NEUTRAL: ClassVar = {"async": False, "defer_loading": False, "allowed_callers": ["direct"]}

    name: str
    description: str | None = None


class FunctionTool(_NamedTool):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def as_function(self) -> Body:
        own = {"name", "description", "parameters", "strict"}
        return self.model_dump(include=own, exclude_none=True)


class CustomTool(_NamedTool):
    type: Literal["custom"]
    format: dict[str, Any] | None = None

    def as_function(self) -> Body:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if grammar := self._grammar():
            text["description"] += f" It must follow this grammar:\n{grammar}"
        parameters = {"type": "object", "properties": {_INPUT: text}, "required": [_INPUT]}
        return {"name": self.name, "description": self.description or "", "parameters": parameters}

    def ignored_fields(self) -> Iterator[str]:
        """Yield the names of this tool definition's fields that the server does not honour."""
        yield from super().ignored_fields()
        # The prompt shows the grammar to the model, but decoding does not enforce it.
        if self._grammar():
            yield "format"

    def _grammar(self) -> str:
        match self.format:
            case {"definition": str(definition)} | {"grammar": {"definition": str(definition)}}:
                return definition
        return ""


class ToolNamespace(RequestPart):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: FailFastList[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


_SupportedTool = FunctionTool | CustomTool | ToolNamespace
OpenAiTool = Annotated[
    _SupportedTool | VendorOnly,
    or_vendor_only(_SupportedTool, r"(?!(function|custom|namespace)\Z).+"),
]


class ClientToolCall(NamedTuple):
    """A tool call, with the tool's name and namespace as the client declared them.

    `text` is a function's JSON arguments, or a custom tool's free-text input.
    """

    name: str
    namespace: str
    is_custom: bool
    text: str


class Toolbox:
    """A request's tools, keyed by the names that the model sees.

    If two tools have the same name, the later tool replaces the earlier.
    """

    def __init__(self, tools: Sequence[_SupportedTool | VendorOnly]) -> None:
        self._functions: dict[str, Body] = {}
        self._tools: dict[str, tuple[str, FunctionTool | CustomTool]] = {}  # (namespace, tool)
        for tool in tools:
            if isinstance(tool, ToolNamespace):
                self._add_namespace(tool)
            elif not isinstance(tool, VendorOnly):
                self._add("", tool)

    @property
    def functions(self) -> list[Body]:
        return list(self._functions.values())

    def names_in(self, namespace: str) -> list[str]:
        return [name for name, (own, _) in self._tools.items() if own == namespace]

    def resolve_name(self, name: str) -> str:
        """Return a tool's full name as the model sees it, with any namespace prefix.

        `name` may leave out the namespace if only one tool has that name.
        """
        full = [known for known, (_, tool) in self._tools.items() if tool.name == name]
        return full[0] if name not in self._tools and len(full) == 1 else name

    def to_client_call(self, call: ToolCall) -> ClientToolCall:
        """Convert a model's tool call to the form in which the client declared the tool.

        The model sees one flat list of functions with JSON arguments. OpenAI's API also lets a
        client put tools in named groups (namespaces), and declare custom tools, which take free
        text instead of JSON.
        """
        namespace, tool = self._tools.get(self.resolve_name(call.name), ("", None))
        is_custom, text = isinstance(tool, CustomTool), arguments_text(call)
        if is_custom and len(call.arguments) == 1:
            (value,) = call.arguments.values()
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return ClientToolCall(tool.name if tool else call.name, namespace, is_custom, text)

    def _add_namespace(self, namespace: ToolNamespace) -> None:
        """Add the tools of an OpenAI tool namespace.

        The namespace's description is appended to the description of its first tool.
        """
        functions = [self._add(namespace.name, tool) for tool in namespace.tools]
        if functions and namespace.description:
            about = f"All {full_name(namespace.name, '*')} tools: {namespace.description}"
            own = functions[0].get("description", "")
            functions[0]["description"] = f"{own}\n\n{about}".lstrip()

    def _add(self, namespace: str, tool: FunctionTool | CustomTool) -> Body:
        name = full_name(namespace, tool.name)
        if len(self._tools) >= MAX_TOOLS and name not in self._tools:
            raise ArgumentError(f"There are over {MAX_TOOLS} tools, which is the limit.")
        self._tools[name] = namespace, tool
        self._functions[name] = tool.as_function() | {"name": name}
        return self._functions[name]


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def full_names(tools: Sequence[_SupportedTool | VendorOnly]) -> Iterator[str]:
    for tool in tools:
        if isinstance(tool, ToolNamespace):
            yield from (full_name(tool.name, inner.name) for inner in tool.tools)
        elif not isinstance(tool, VendorOnly):
            yield tool.name


def custom_arguments(text: object) -> Body:
    return {_INPUT: text}
