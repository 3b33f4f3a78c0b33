"""Writes a Lark grammar that allows only tool calls, in a model's own syntax.

llguidance can enforce a JSON schema on JSON text, but some models write calls in another syntax,
such as `weather(city="Oslo")`. For those models, this module translates the schema's objects, lists
and plain strings into Lark rules. Other values, such as numbers, are left to llguidance as JSON.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from genloop.text.markers import MarkerCodes
from genloop.text.tool_calls.calls import block_delimiters, text_around_arguments
from genloop.text.tool_calls.dialects import Dialect, LiteralSyntax, TagSyntax
from genloop.text.tool_calls.literals import write_key, write_value
from genloop.text.tool_calls.schemas import (
    DEFINITION_KEYWORDS,
    Schema,
    children_of,
    coerce_counts_to_int,
    inline_references,
    map_children,
    merge_all_of,
    properties_of,
    without_keys,
)
from genloop.text.tool_calls.tags import allowed_types, tags_around
from genloop.text.tool_calls.tools import ToolPolicy
from genloop_models.errors import ArgumentError

# Free whitespace lets a small model write it for ever.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_EMPTY = '""'
_ANNOTATION_KEYWORDS = frozenset(
    """title description default examples deprecated readOnly writeOnly $comment $schema
    $id""".split()
)
_STRING_KEYWORDS = frozenset({"type", "minLength", "maxLength"})
_ARRAY_KEYWORDS = frozenset({"type", "items", "minItems", "maxItems"})
_OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})
# A tool that is not strict keeps only these, if llguidance cannot otherwise follow its schema.
_CORE_KEYWORDS = _STRING_KEYWORDS | _ARRAY_KEYWORDS | _OBJECT_KEYWORDS
_CORE_KEYWORDS |= {"enum", "const", "anyOf", "oneOf", "$ref", *DEFINITION_KEYWORDS}
_PROPERTY_SOURCE_KEYWORDS = frozenset(
    {"properties", "additionalProperties", "patternProperties", "anyOf", "oneOf", "$ref"}
)
_UNENFORCED = ("uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else")


class CallGrammarBuilder:
    """Builds the Lark grammar for one request's tool calls.

    Its private methods each return a Lark expression, and add the rules that the expression needs.
    """

    def __init__(
        self, dialect: Dialect, markers: MarkerCodes, try_compile: Callable[[str], str]
    ) -> None:
        """Start an empty grammar for tool calls in the syntax that `dialect` describes.

        `try_compile` compiles a grammar, and returns llguidance's error message, or "" on success.
        """
        self._dialect = dialect
        self._markers = markers
        self._try_compile = try_compile
        self._rules: list[str] = []
        self._definitions: Schema = {}  # Those of the tool whose rules are being written.

    def build(self, tools: ToolPolicy) -> str:
        dialect = self._dialect
        call = self._add_rule(" | ".join(map(self._call, tools.allowed.values())))
        calls = call
        if dialect.separator is not None and not tools.is_single_call:
            calls = f"{call} ({self._text(dialect.separator)} {call})*"
        start, end = map(self._text, block_delimiters(dialect))
        blocks = block = self._add_rule(f"{start} {calls} {end}")
        if dialect.between_blocks is not None and not tools.is_single_call:
            blocks = f"{block} ({self._text(dialect.between_blocks)} {block})*"
        return "\n".join([f"start: {blocks}", *self._rules])

    def _call(self, function: Schema) -> str:
        # As a definition, the whole schema can be referred to from the schema of any one part.
        schema = self._enforceable_schema(function)
        self._definitions = {"parameters": schema}
        try:
            arguments = self._arguments(schema)
        except (TypeError, ValueError) as cause:  # llguidance skips parts that no value can reach.
            raise _unusable_schema_error(function, str(cause)) from None
        before, after = map(self._text, text_around_arguments(function["name"], self._dialect))
        return self._add_rule(f"{before} {arguments} {after}")

    def _arguments(self, schema: Schema) -> str:
        syntax = self._dialect.argument_syntax
        if isinstance(syntax, str):
            return self._json(schema)
        body = without_keys(schema, *DEFINITION_KEYWORDS)
        whole = inline_references(body | {"$defs": self._definitions})
        choices = [
            self._literal_arguments(member, syntax)
            if isinstance(syntax, LiteralSyntax)
            else self._tagged_arguments(member, syntax) or _EMPTY
            for member in _union_members(whole)
        ]
        return self._add_rule(" | ".join(choices))

    def _enforceable_schema(self, function: Schema) -> Schema:
        """Return a tool's parameter schema, simplified if necessary so that llguidance compiles it.

        The first fallback drops keywords that llguidance cannot enforce, such as `uniqueItems`. The
        second keeps only basic keywords, such as `type` and `enum`. A tool marked `strict` gets
        neither fallback. Raise an error if nothing compiles.
        """
        given = coerce_counts_to_int(function.get("parameters") or {}) | {"type": "object"}
        if not _has_composed_objects(given):
            given = _forbid_extra_properties(
                given if given.keys() & _PROPERTY_SOURCE_KEYWORDS else given | {"properties": {}}
            )
        relaxations: list[Callable[[Schema], Schema]] = [lambda schema: schema]
        if not function.get("strict"):
            relaxations += [_drop_unenforced_keywords, _keep_core_keywords]
        for relax in relaxations:
            schema = _standardise_schema(given, relax)
            whole = {"$ref": "#/$defs/parameters", "$defs": {"parameters": schema}}
            if not (compile_error := self._try_compile(f"start: {_json_source(whole)}")):
                return schema
        raise _unusable_schema_error(function, compile_error)

    def _tagged_arguments(self, schema: Schema, syntax: TagSyntax) -> str:
        arguments = []
        for key, value in _properties(schema).items():
            choices = []
            members = _union_members(value)
            for member in members:
                is_text = allowed_types(member) <= {"string"}
                before, after = tags_around(key, is_text, syntax)
                rest = self._raw_string(member, after) if is_text else self._json(member, after)
                choices.append(f"{self._text(before)} {rest}")
            optional = "" if key in _required_keys(schema) else "?"
            arguments.append(self._add_rule(" | ".join(choices)) + optional)
        return " ".join(arguments)

    def _raw_string(self, schema: Schema, terminator: str) -> str:
        """Return a Lark expression for a string value without escapes, followed by `terminator`.

        The value must fit `schema`. In `<parameter=city>Oslo</parameter>`, for example, the value
        is `Oslo` and the terminator is `</parameter>`.
        """
        if (values := _enum_values(schema)) is not None:
            return self._add_rule(
                " | ".join(f"{self._marked_text(v)} {self._text(terminator)}" for v in values)
            )
        marked = self._markers.mark(terminator)
        suffix = marked[: next((i for i, c in enumerate(marked) if c in self._markers.ids), None)]
        body = self._add_rule(self._string_regex(schema), terminal=True)
        if suffix.strip():
            lexeme = self._add_rule(f"{body} {json.dumps(suffix)}", "[lazy]")
        else:
            lexeme = self._add_rule(f"{body} {json.dumps(suffix)}", terminal=True)
        return f"{lexeme} {self._marked_text(marked[len(suffix) :])}"

    def _string_regex(self, schema: Schema) -> str:
        from llguidance import regex_to_lark

        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        length = f"/(?s:.){{{least},{'' if most is None else int(most)}}}/"
        if not isinstance(pattern := schema.get("pattern"), str):
            return length
        both = f"{length} & /{regex_to_lark(_whole_string_regex(pattern), 'dw')}/"
        return length if self._try_compile(f"start: TEXT\nTEXT: {both}") else both

    def _literal_arguments(self, schema: Schema, syntax: LiteralSyntax) -> str:
        members = self._members(schema, syntax, lambda key: _argument_name(key, syntax))
        opener, closer = map(self._text, syntax.brackets)
        return f"{opener} {members} {closer}"

    def _members(
        self, schema: Schema, syntax: LiteralSyntax, format_key: Callable[[str], str]
    ) -> str:
        """Return the Lark expression for an object's comma-separated properties.

        `format_key` adds a key's punctuation, for example turning `city` into `city=`.
        """
        properties = _properties(schema)
        comma = self._text(syntax.comma)
        # The grammar allows one order only: the schema's, or alphabetical if `syntax.quote` is set.
        # The rules for this property and all later ones: with no comma before them, and with one.
        as_first = as_later = ""
        for key in reversed(sorted(properties, key=str.lower) if syntax.quote else [*properties]):
            label = self._text(format_key(key))
            member = self._add_rule(f"{label} {self._value(properties[key], syntax)}")
            if key in _required_keys(schema):
                as_first, as_later = f"{member} {as_later}", f"{comma} {member} {as_later}"
            else:
                as_first = f"{member} {as_later} | {as_first or _EMPTY}"
                as_later = f"({comma} {member})? {as_later}"
            as_first, as_later = self._add_rule(as_first), self._add_rule(as_later)
        return as_first

    def _value(self, schema: Schema, syntax: LiteralSyntax) -> str:
        kind, keywords = schema.get("type"), schema.keys() - _ANNOTATION_KEYWORDS
        values = _enum_values(schema)
        if values is None and keywords == {"type"} and kind in ("boolean", "null"):
            values = [True, False] if kind == "boolean" else [None]
        if values is not None:
            return self._add_rule(" | ".join(self._text(write_value(v, syntax)) for v in values))
        if len(members := _union_members(schema)) > 1:
            return self._add_rule(" | ".join(self._value(member, syntax) for member in members))
        if kind == "string" and syntax.quote and keywords <= {*_STRING_KEYWORDS, "pattern"}:
            return f"{self._text(syntax.quote)} {self._raw_string(schema, syntax.quote)}"
        has_item_schema = isinstance(schema.get("items"), dict)
        if kind == "array" and keywords <= _ARRAY_KEYWORDS and has_item_schema:
            return self._list(schema, syntax)
        is_open = not properties_of(schema) or isinstance(schema.get("additionalProperties"), dict)
        if kind == "object" and keywords <= _OBJECT_KEYWORDS and not is_open:
            pairs = self._members(schema, syntax, lambda key: write_key(key, syntax) + syntax.colon)
            return f'"{{" {pairs} "}}"'
        return self._json(schema)  # Whatever reads these literals reads JSON too.

    def _list(self, schema: Schema, syntax: LiteralSyntax) -> str:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._add_rule(self._value(schema["items"], syntax))
        more = self._add_rule(f"{self._text(syntax.comma)} {item}")
        count = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        items = item if most == 1 else f"{item} {more}{count}"
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _json(self, schema: Schema, terminator: str = "") -> str:
        schema = without_keys(schema, *DEFINITION_KEYWORDS)
        if '"$ref"' in json.dumps(schema):
            schema["$defs"] = self._definitions
        return f"{self._add_rule(_json_source(schema))} {self._text(terminator)}"

    def _text(self, text: str) -> str:
        return self._marked_text(self._markers.mark(text))

    def _marked_text(self, marked: str) -> str:
        """Return a Lark expression that matches a fixed string, which may include special tokens.

        `marked` is the string, with each special token replaced by a one-character code from
        `MarkerCodes`. A special token such as `<tool_call>` is matched by its token id, so the
        model cannot spell it out with ordinary tokens.
        """
        ids = self._markers.ids
        # Each character is its own lexeme, since llguidance cannot backtrack within a lexeme.
        parts = (f"<[{ids[c]}]>" if c in ids else json.dumps(c, ensure_ascii=False) for c in marked)
        return " ".join(parts) or _EMPTY

    def _add_rule(self, body: str, attribute: str = "", terminal: bool = False) -> str:
        """Add a rule or a terminal to the grammar, and return its generated name.

        `attribute` is an llguidance annotation to put after that name, such as `[lazy]`.
        """
        name = f"{'TEXT' if terminal else 'rule'}_{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name


def _json_source(schema: Schema) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": JSON_LAYOUT | {"coerce_one_of": True}})


def _unusable_schema_error(function: Schema, compile_error: str) -> ArgumentError:
    return ArgumentError(
        f"The schema of the tool {function['name']} cannot be used: {compile_error:.500}"
    )


def _forbid_extra_properties(schema: Schema) -> Schema:
    """Forbid unlisted properties in each object schema that lists its properties.

    Without this, a small model would invent arguments. An explicit `additionalProperties` is kept.
    """
    schema = map_children(schema, _forbid_extra_properties)
    required = schema.get("required") or []
    listed = properties_of(schema)
    lists_all = isinstance(required, list) and all(str(key) in listed for key in required)
    if "properties" in schema and lists_all:
        return {"additionalProperties": False} | schema
    return schema


def _has_composed_objects(schema: Schema) -> bool:
    """Return whether any object in the schema combines several subschemas, as `allOf` does.

    It is unsafe to add `additionalProperties: false` to such subschemas. If one lists `city` and
    another lists `date`, each would reject the other's property.
    """
    has_more = "properties" in schema and schema.keys() & {"anyOf", "oneOf", "$ref"}
    is_composed = bool("allOf" in schema or has_more)
    return is_composed or any(map(_has_composed_objects, children_of(schema)))


def _standardise_schema(schema: Schema, relax: Callable[[Schema], Schema]) -> Schema:
    """Convert a tool's parameter schema to standard JSON Schema, for llguidance to compile.

    For example, the non-standard `nullable: true` becomes a union with null. `relax` is called on
    every subschema, and may remove keywords that llguidance cannot enforce.

    The caller must embed the result in a larger schema, at `#/$defs/parameters`. Local `$ref`s are
    rewritten to point there.
    """
    schema = relax(without_keys(schema, "$id", "$schema"))
    schema = map_children(schema, lambda child: _standardise_schema(child, relax))
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        schema["$ref"] = f"#/$defs/parameters{reference[1:]}"
    members = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(members, list) and all(isinstance(m, dict) and "type" in m for m in members):
        is_first_type = members and schema.get("type") == members[0]["type"] != "object"
        schema = without_keys(schema, "type") if is_first_type else schema
    if schema.pop("nullable", None) is True:
        return {"anyOf": [schema, {"type": "null"}]}
    return schema


def _drop_unenforced_keywords(schema: Schema) -> Schema:
    return without_keys(schema, *_UNENFORCED, "format", "propertyNames", "dependentRequired")


def _keep_core_keywords(schema: Schema) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword in _CORE_KEYWORDS}


def _properties(schema: Schema) -> dict[str, Schema]:
    """Return the schema of each property of an object schema, by name.

    A name that is in `required` but not in `properties` gets `{}`, which allows any value.
    """
    return dict.fromkeys(_required_keys(schema), Schema()) | properties_of(schema)


def _required_keys(schema: Schema) -> list[str]:
    return list(schema.get("required") or ())


def _union_members(schema: Schema) -> list[Schema]:
    """Return the alternatives of a union schema. Any other schema gives a list of one item."""
    schema = merge_all_of(schema)
    rest = without_keys(schema, "anyOf", "oneOf", *_ANNOTATION_KEYWORDS)
    members = schema.get("anyOf") or schema.get("oneOf")
    if members and all(isinstance(member, dict) for member in members):
        return [each for member in members for each in _union_members({"allOf": [rest, member]})]
    if isinstance(schema.get("type"), list) and _enum_values(schema) is None:
        return [rest | {"type": kind} for kind in schema["type"]]
    return [schema]


def _enum_values(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum") or None


def _argument_name(key: str, syntax: LiteralSyntax) -> str:
    return (key if key.isidentifier() else write_key(key, syntax)) + syntax.assign


def _whole_string_regex(pattern: str) -> str:
    """Convert a JSON schema's `pattern` to a regex that llguidance can use.

    A `pattern` may match anywhere in a string. llguidance always matches the whole string, and does
    not accept `^` or `$`. For example, `^abc` becomes `abc(?s:.*)`.
    """
    alternatives: list[list[str]] = [[]]
    depth = 0
    # An atom is an escape, a character class or one character. A class may be unclosed, so that
    # many `[` cannot take quadratic time.
    for atom in re.findall(r"(?s)\\.|\[(?:\\.|[^]\\])*]?|.", pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    for atoms in alternatives:
        atoms[:] = atoms[1:] if atoms[:1] == ["^"] else ["(?s:.*)", *atoms]
        atoms[:] = atoms[:-1] if atoms[-1:] == ["$"] else [*atoms, "(?s:.*)"]
    return "|".join(map("".join, alternatives))
