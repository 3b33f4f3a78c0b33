"""Makes sure that a chat template prints the whole schema of each tool.

Most templates print a schema as JSON, so the schema needs no change. Other templates, such as
Gemma-4's, print only some keywords. Such a template gets a simplified schema. Any keywords that the
template would still omit are appended to the tool's description.
"""

import json
from functools import cache, cached_property
from typing import Any

from genloop.text.messages import Message
from genloop.text.templates.template import ChatTemplate
from genloop.text.tool_calls.schemas import (
    Schema,
    force_single_type,
    inline_references,
    map_children,
    properties_of,
)

# The path from a tool's parameters to a schema inside them: "properties" or "items" at each level.
SchemaPath = tuple[str, ...]

_TYPES = ("string", "integer", "number", "boolean", "array", "object")
_SAMPLE_UNION = [{"type": "string"}, {"type": "integer"}]
# A value with which to probe each keyword. All others are probed as "minimum" is.
_SAMPLES: dict[str, Any] = {
    **dict.fromkeys(("description", "default", "format", "pattern"), "sample"),
    **dict.fromkeys(("anyOf", "oneOf"), _SAMPLE_UNION),
    "enum": ["sample"],
    "required": ["key"],
    "nullable": True,
    "minimum": 7,
}
_STRUCTURAL_KEYWORDS = ("type", "properties", "items")
_UNIMPORTANT = ("title", "$schema", "$id", "$comment")
_NO_OP_KEYWORDS: tuple[tuple[str, object], ...] = (
    ("default", None),
    ("description", ""),
    ("required", []),
    ("nullable", False),
    ("additionalProperties", False),
    ("additionalProperties", True),
)
_MAX_PROBE_DEPTH = 3


class ToolSchemaAdapter:
    """Works around a chat template that leaves some JSON Schema keywords out of the prompt.

    The adapter renders made-up tools to learn which keywords are lost. It then copies those
    keywords into each real tool's description.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._prints_keyword = cache(self._probe_keyword)
        self._prints_property = cache(self._probe_property)

    def adapt(self, tool: Message) -> Message:
        """Return `tool`, adding to its description any schema keywords that the template omits."""
        if self._prints_json:
            return tool
        function = tool["function"]
        given = {"type": "object", "properties": {}} | (function.get("parameters") or {})
        parameters = _add_empty_properties(force_single_type(inline_references(given)))
        description = str(function.get("description") or "")
        if unprinted := self._unprinted_schema(parameters, ()):
            rest = json.dumps(unprinted, ensure_ascii=False)
            description = f"{description} Its parameters also follow this schema: {rest}".lstrip()
        adapted: Message = {"description": description}
        if function.get("parameters") or not self._can_omit_parameters:
            adapted["parameters"] = parameters
        return tool | {"function": function | adapted}

    @cached_property
    def _prints_json(self) -> bool:
        schema = _nest_schema(("properties",), {"type": "string", "x-inner": 1}) | {"x-outer": 1}
        text = self._render(schema)
        return "x-inner" in text and "x-outer" in text

    @cached_property
    def _can_omit_parameters(self) -> bool:
        return bool(self._render(None))

    def _unprinted_schema(self, schema: Schema, path: SchemaPath) -> Schema:
        """Return the part of a tool's `schema` that the chat template leaves out of the prompt.

        What a template prints can depend on nesting, so `path` says where `schema` sits. It is `()`
        for the whole parameters object, `("properties",)` for one parameter, and
        `("properties", "items")` for the items of an array parameter.
        """
        kind = schema.get("type") if schema.get("type") in _TYPES else "string"
        probed_path = path[:_MAX_PROBE_DEPTH]
        unprinted = {
            keyword: value
            for keyword, value in schema.items()
            if keyword not in (*_STRUCTURAL_KEYWORDS, *_UNIMPORTANT)
            and (keyword, value) not in _NO_OP_KEYWORDS
            and not self._prints_keyword(probed_path, kind, _keyword_to_probe(keyword))
        }
        for name, inner in properties_of(schema).items():
            # A template may mistake a property that has the name of a keyword for that keyword.
            probed_name = name if name in (*_STRUCTURAL_KEYWORDS, *_SAMPLES) else "key"
            if self._prints_property(probed_path, probed_name):
                inner = self._unprinted_schema(inner, (*path, "properties"))
            if inner:
                unprinted.setdefault("properties", {})[name] = inner
        if isinstance(items := schema.get("items"), dict):
            if self._prints_keyword(probed_path, "array", "items"):
                items = self._unprinted_schema(items, (*path, "items"))
            if items:
                unprinted["items"] = items
        return unprinted

    def _probe_keyword(self, path: SchemaPath, json_type: str, keyword: str) -> bool:
        """Test whether the chat template prints a JSON Schema keyword, such as `minimum`.

        The test uses a made-up tool with a value of `json_type` nested at `path`. For example, the
        path `("properties", "items")` means the items of an array parameter.
        """
        plain: Schema = {"type": json_type}
        if json_type in ("object", "array"):
            step = "properties" if json_type == "object" else "items"
            plain = _nest_schema((step,), {"type": "string"})
        changed = plain | {keyword: _SAMPLES.get(keyword, {"type": "boolean"})}
        prompt = self._render(_nest_schema(path, changed))
        return prompt not in ("", self._render(_nest_schema(path, plain)))

    def _probe_property(self, path: SchemaPath, name: str) -> bool:
        variants = ({name: {"type": kind}} for kind in ("string", "boolean"))
        schemas = (_nest_schema(path, {"type": "object", "properties": p}) for p in variants)
        return len(set(map(self._render, schemas))) > 1

    def _render(self, parameters: Schema | None) -> str:
        function: Message = {"name": "probe", "description": "A probe."}
        if parameters:
            function["parameters"] = parameters
        tools = [{"type": "function", "function": function}]
        return self._template.try_render([{"role": "user", "content": "?"}], tools)


def _keyword_to_probe(keyword: str) -> str:
    return keyword if keyword in _SAMPLES else "minimum"


def _nest_schema(path: SchemaPath, schema: Schema) -> Schema:
    """Nest a JSON schema inside object and array schemas, one level for each step of `path`.

    The step "items" adds an array, and "properties" adds an object with one property, named "key".
    The outermost step comes first, so `("properties", "items")` gives an object holding an array.
    """
    for step in reversed(path):
        if step == "items":
            schema = {"type": "array", "items": schema}
        else:
            schema = {"type": "object", "properties": {"key": schema}}
    return schema


def _add_empty_properties(schema: Schema) -> Schema:
    """Add an empty `properties` to every object schema that lacks the key.

    Without that key, Gemma-4's template mistakes the schema's keywords for property names.
    """
    schema = map_children(schema, _add_empty_properties)
    return {"properties": {}} | schema if schema.get("type") == "object" else schema
