"""Parses and writes arguments in tags, such as `<parameter=city>Oslo</parameter>`."""

import json
import re
from contextlib import suppress
from typing import Any

from genloop.text.tool_calls.dialects import TagSyntax
from genloop.text.tool_calls.literals import parse_python_value
from genloop.text.tool_calls.scanner import Scanner, UnterminatedStringError, compile_call_pattern
from genloop.text.tool_calls.schemas import Schema, properties_of, type_name


def write_tags(arguments: dict[str, Any], syntax: TagSyntax) -> str:
    written = []
    for key, value in arguments.items():
        is_text = isinstance(value, str)
        before, after = tags_around(key, is_text, syntax)
        written += [before, value if is_text else json.dumps(value, ensure_ascii=False), after]
    return "".join(written)


def tags_around(key: str, is_text: bool, syntax: TagSyntax) -> tuple[str, str]:
    pattern = syntax.pattern if is_text else syntax.json_pattern or syntax.pattern
    before, after = pattern.split("$value")
    return before.replace("$key", key), after


def parse_tags(
    scanner: Scanner, syntax: TagSyntax, schema: Schema, call_end: str
) -> dict[str, Any]:
    """Parse tool-call arguments written in tags, such as `<parameter=city>Oslo</parameter>`.

    `call_end` is the text that follows the last argument, such as `</function>`.
    """
    properties, arguments = properties_of(schema), {}
    patterns = [scanner.markers.mark(p) for p in (syntax.pattern, syntax.json_pattern) if p]
    while pattern := next((p for p in patterns if _opening_tag_regex(p).match(scanner.rest)), None):
        key = scanner.expect(_opening_tag_regex(pattern))["key"].strip()
        text = _read_value_text(scanner, pattern, call_end)
        closing_tag = pattern.split("$value")[1].strip()
        if len(_opening_tag_regex(pattern).findall(text)) > text.count(closing_tag):
            scanner.fail()  # The value lacks its closing tag, and has swallowed the next one.
        if not syntax.json_pattern:
            arguments[key] = _parse_typed_value(text, properties.get(key, {}), scanner)
        else:
            is_text = pattern == patterns[0]
            arguments[key] = text if is_text else _parse_typed_value(text, {}, scanner)
    return arguments


def allowed_types(schema: Schema) -> set[str]:
    """Return the JSON types that a schema allows, or an empty set if it names none."""
    kinds = schema.get("type")
    found = {kind for kind in (kinds if isinstance(kinds, list) else [kinds]) if type(kind) is str}
    if schema.get("nullable") is True:
        found.add("null")
    if isinstance(schema.get("enum"), list):
        found |= set(map(type_name, schema["enum"]))
    if "const" in schema:
        found.add(type_name(schema["const"]))
    for keyword in ("anyOf", "oneOf", "allOf"):
        members = schema[keyword] if isinstance(schema.get(keyword), list) else []
        found = found.union(*(allowed_types(m) for m in members if isinstance(m, dict)))
    return found | {"integer"} if "number" in found else found


def _opening_tag_regex(pattern: str) -> re.Pattern[str]:
    return compile_call_pattern(pattern.partition("$value")[0])


def _read_value_text(scanner: Scanner, pattern: str, call_end: str) -> str:
    """Consume one tool-call argument's value and closing tag, and return the value's text.

    `pattern` is the syntax of an argument, such as `<parameter=$key>$value</parameter>`, and
    `call_end` is the text that ends the call, such as `</function>`. Since a value may itself
    contain `</parameter>`, that tag counts only if another argument or `call_end` follows it.
    """
    before, after = pattern.split("$value")
    next_tags = [re.escape(before.partition("$key")[0].strip()), re.escape(call_end.strip()) or "$"]
    closer = re.compile(rf"{re.escape(after.strip())}(?=\s*(?:{'|'.join(next_tags)}))")
    if not (end := closer.search(scanner.text, scanner.position)):
        raise UnterminatedStringError
    text = scanner.text[scanner.position : end.start()]
    scanner.position = end.end()
    # Strip only the white space that the pattern puts around `$value`. The rest is in the value.
    text = text.removeprefix(before[len(before.rstrip()) :])
    return text.removesuffix(after[: len(after) - len(after.lstrip())])


def _parse_typed_value(text: str, schema: Schema, call_scanner: Scanner) -> Any:
    """Parse a tool-call argument as JSON or a Python literal, or else return the text unchanged.

    The schema settles ambiguous text. For example, `42` becomes an integer, unless the schema
    allows only strings.
    """
    kinds = allowed_types(schema)
    for parse in (Scanner.read_json, parse_python_value):
        # The value gets its own scanner, which takes only the marker tokens from `call_scanner`.
        scanner = Scanner(f"{text},", call_scanner.markers)
        with suppress(ValueError):
            value = parse(scanner)
            is_wanted = "string" not in kinds or type_name(value) in kinds
            if scanner.rest.strip() == "," and is_wanted and not isinstance(value, str):
                return value
    return text
