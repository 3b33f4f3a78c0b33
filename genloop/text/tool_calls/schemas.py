"""Walks and simplifies JSON schemas, for chat templates and grammars that know few keywords."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from genloop_models.errors import ArgumentError

Schema = dict[str, Any]

MAX_INLINED_SCHEMAS = 20_000  # A few nested references can stand for billions.
MAX_INLINED_DEPTH = 100

DEFINITION_KEYWORDS = ("$defs", "definitions")
_SUBSCHEMA_KEYWORDS = ("items", "additionalProperties", "not")
_SUBSCHEMA_LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SUBSCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", *DEFINITION_KEYWORDS)
_COUNT_KEYWORDS = [
    end + noun for end in ("min", "max") for noun in ("Length", "Items", "Properties", "Contains")
]
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def type_name(value: object) -> str:
    """Return the JSON schema type of a JSON value."""
    return _TYPE_NAMES[type(value)]


def map_children(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """Copy a schema, applying `change` to each schema directly inside it."""

    def changed(child: Any) -> Any:
        return change(child) if isinstance(child, dict) else child

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SUBSCHEMA_KEYWORDS:
            copy[keyword] = changed(value)
        elif keyword in _SUBSCHEMA_LIST_KEYWORDS and isinstance(value, list):
            copy[keyword] = [changed(child) for child in value]
        elif keyword in _SUBSCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            copy[keyword] = {name: changed(child) for name, child in value.items()}
    return copy


def children_of(schema: Schema) -> list[Schema]:
    children = []

    def collect(child: Schema) -> Schema:
        children.append(child)
        return child

    map_children(schema, collect)
    return children


def inline_references(root: Schema) -> Schema:
    """Replace each `$ref` in a schema with the schema that the `$ref` points to.

    The definitions, such as `$defs`, are then dropped. A recursive `$ref` cannot be inlined. It
    stays in place, along with the definitions, and gets a copy of its target's `type` keyword.
    """
    count = 0
    is_recursive = False

    def inlined(schema: Schema, enclosing_refs: tuple[str, ...], depth: int) -> Schema:
        nonlocal count, is_recursive
        count += 1
        if count > MAX_INLINED_SCHEMAS or depth > MAX_INLINED_DEPTH:
            raise ArgumentError(
                f"A tool's schema is too large once its references are followed. The limits are "
                f"{MAX_INLINED_SCHEMAS:,} parts and {MAX_INLINED_DEPTH} levels."
            )
        reference = schema.get("$ref")
        referenced = _resolve_reference(root, reference)
        if referenced is None:
            return map_children(schema, lambda child: inlined(child, enclosing_refs, depth + 1))
        if reference in enclosing_refs:
            is_recursive = True
            return {"type": referenced.get("type", "object")} | schema
        merged = without_keys(referenced, *DEFINITION_KEYWORDS) | without_keys(schema, "$ref")
        return inlined(merged, (*enclosing_refs, str(reference)), depth + 1)

    result = inlined(without_keys(root, *DEFINITION_KEYWORDS), ("#",), 0)
    return result | {key: root[key] for key in DEFINITION_KEYWORDS if is_recursive and key in root}


def force_single_type(schema: Schema) -> Schema:
    """Give a schema and each of its subschemas exactly one `type`, as Gemma-4's template needs.

    - "integer or null" becomes `type: integer` with `nullable: true`.
    - "integer or string" keeps both alternatives, and gains the first one's type, `integer`.
    - A schema that allows any value gets `type: string`.
    """
    schema = map_children(merge_all_of(schema), force_single_type)
    kinds = schema.get("type")
    if isinstance(kinds, list) and kinds:
        schema = {"anyOf": [{"type": kind} for kind in kinds]} | without_keys(schema, "type")
    if "const" in schema:
        schema = without_keys(schema, "const") | {"enum": [schema["const"]]}
    for keyword in ("anyOf", "oneOf"):
        members = schema.get(keyword)
        if members and isinstance(members, list) and all(isinstance(m, dict) for m in members):
            schema = _collapse_union(schema, keyword)
    if "type" in schema or "$ref" in schema:
        return schema
    return {"type": _implied_type(schema)} | schema


def coerce_counts_to_int(value: Any) -> Any:
    """Copy a schema, converting counts such as `maxLength: 3.0` to integers, for llguidance."""
    if isinstance(value, list):
        return [*map(coerce_counts_to_int, value)]
    if not isinstance(value, dict):
        return value
    return {
        key: int(item)
        if key in _COUNT_KEYWORDS and isinstance(item, float) and item.is_integer()
        else coerce_counts_to_int(item)
        for key, item in value.items()
    }


def without_keys(schema: Schema, *keywords: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in keywords}


def properties_of(schema: object) -> dict[str, Schema]:
    """Return the schema of each property of an object schema, by name.

    A property's schema that is not a dict, such as `true`, is returned as `{}`.
    """
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict):
        return {}
    return {name: value if isinstance(value, dict) else {} for name, value in properties.items()}


def _resolve_reference(root: Schema, reference: object) -> Schema | None:
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    node: Any = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else None


def merge_all_of(schema: Schema) -> Schema:
    """Merge the members of a schema's `allOf` into the schema itself.

    Schema generators write `allOf` to put a description beside a reference, or to extend an object.
    """
    members = schema.get("allOf")
    if not isinstance(members, list) or not all(isinstance(member, dict) for member in members):
        return schema
    merged: Schema = {}
    for member in (*map(merge_all_of, members), without_keys(schema, "allOf")):
        for keyword, value in member.items():
            earlier = merged.get(keyword)
            if keyword == "properties" and isinstance(earlier, dict) and isinstance(value, dict):
                value = earlier | value
            elif keyword == "required" and isinstance(earlier, list) and isinstance(value, list):
                value = earlier + value
            merged[keyword] = value
    return merged


def _collapse_union(schema: Schema, keyword: str) -> Schema:
    members = schema[keyword]
    others = [member for member in members if member.get("type") != "null"] or members
    nullable = {"nullable": True} if len(others) < len(members) else {}
    rest = without_keys(schema, keyword)
    if len(others) == 1:
        return dict(others[0]) | nullable | rest
    return {"type": others[0].get("type", "object"), keyword: others} | nullable | rest


def _implied_type(schema: Schema) -> str:
    values = schema.get("enum")
    if values and isinstance(values, list):
        return type_name(next((value for value in values if value is not None), None))
    if "properties" in schema or "required" in schema:
        return "object"
    return "array" if "items" in schema or "prefixItems" in schema else "string"
