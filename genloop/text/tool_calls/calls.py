"""Parses and writes tool calls, in the syntax (`Dialect`) of any model family."""

import json
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from genloop.results import ToolCall
from genloop.text.markers import MarkerCodes
from genloop.text.tool_calls.dialects import Dialect, LiteralSyntax, TagSyntax
from genloop.text.tool_calls.literals import LiteralParser, write_literals
from genloop.text.tool_calls.scanner import (
    NAME_PATTERN,
    Scanner,
    UnterminatedStringError,
    compile_call_pattern,
    parse_json,
)
from genloop.text.tool_calls.schemas import Schema, inline_references
from genloop.text.tool_calls.tags import parse_tags, write_tags
from genloop.text.tool_calls.tools import MAX_JSON_DEPTH, ToolPolicy
from genloop_models.errors import ArgumentError

NameAndArguments = tuple[str, dict[str, Any]]

# This ends a call's id if the template sorts keys and the model did not. Later prompts keep the
# model's order for such a call, so that the KV cache can be reused. Clients return ids unchanged,
# but some reorder keys, so the order alone would not tell.
UNSORTED_ID_SUFFIX = "_asis"

_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("id", "tool_call_id", "type")


def write_calls(calls: Sequence[NameAndArguments], dialect: Dialect) -> str:
    """Format tool calls as a model would write them in its tool-call syntax, `dialect`."""
    written = []
    for name, arguments in calls:
        before, after = text_around_arguments(name, dialect)
        written.append(before + _write_arguments(arguments, dialect) + after)
    blocks = written if dialect.separator is None else [dialect.separator.join(written)]
    start, end = block_delimiters(dialect)
    between = "\n" if dialect.between_blocks is None else dialect.between_blocks
    return between.join(start + block + end for block in blocks)


def block_delimiters(dialect: Dialect) -> tuple[str, str]:
    """Return the opening and closing text that a model writes around its tool calls."""
    return dialect.opener + dialect.brackets[:1], dialect.brackets[1:] + dialect.closer


def text_around_arguments(name: str, dialect: Dialect) -> tuple[str, str]:
    """Return the text of a tool call before its arguments, and the text after them."""
    if dialect.argument_syntax == "json call":
        name = json.dumps(name, ensure_ascii=False)[1:-1]
    before, after = dialect.call_pattern.replace("$id", "0").replace("$any", "").split("$arguments")
    return before.replace("$name", name), after


def _write_arguments(arguments: dict[str, Any], dialect: Dialect) -> str:
    if isinstance(dialect.argument_syntax, LiteralSyntax):
        return write_literals(arguments, dialect.argument_syntax)
    if isinstance(dialect.argument_syntax, TagSyntax):
        return write_tags(arguments, dialect.argument_syntax)
    return json.dumps(arguments, ensure_ascii=False)


class CallParser:
    """Parses tool calls from a model's output, in any of the given syntaxes (`Dialect`s)."""

    def __init__(
        self, dialects: Sequence[Dialect], markers: MarkerCodes, tools: ToolPolicy
    ) -> None:
        self.tools = tools
        self._markers = markers
        # The dialects to try after each opener, and after text that starts a block with no opener.
        self.dialects_by_opener: dict[str, list[Dialect]] = {}
        self.dialects_by_prefix: dict[str, list[Dialect]] = {}
        for dialect in dialects:
            for opener in filter(None, (dialect.opener, *dialect.other_openers)):
                self.dialects_by_opener.setdefault(markers.mark(opener), []).append(dialect)
            for start in dialect.bare_prefixes:
                for text in {start.replace("$name", name) for name in tools.allowed}:
                    self.dialects_by_prefix.setdefault(markers.mark(text), []).append(dialect)
        self.closers = {markers.mark(dialect.closer) for dialect in dialects} - {""}

    def parse(
        self, opener: str, body: str, closer: str, is_truncated: bool
    ) -> tuple[list[ToolCall], str]:
        """Parse `body`, the text of one or more consecutive tool calls.

        Return the calls and any text left over after them. Raise ValueError if `body` holds no
        valid call.

        - `opener` is the tag before `body`, such as `<tool_call>`. If the model wrote no tag, pass
          the characters that began the call, such as `{"name"`, and leave them in `body` too.
        - `closer` is the tag after `body`, such as `</tool_call>`, or "" if there was none.
        - `is_truncated` says that generation was cut short. Only then is a missing `</tool_call>`
          an error.
        """
        failure: ValueError = ValueError("no dialect reads it")
        for dialect in self.dialects_by_opener.get(opener) or self.dialects_by_prefix[opener]:
            for pattern in (dialect.call_pattern, *dialect.other_call_patterns):
                try:
                    return self._parse_as(dialect, pattern, opener, body, closer, is_truncated)
                except UnterminatedStringError as cause:
                    failure = cause
                except (ValueError, RecursionError):
                    continue
        raise failure

    def _parse_as(
        self,
        dialect: Dialect,
        pattern: str,
        opener: str,
        body: str,
        closer: str,
        is_truncated: bool,
    ) -> tuple[list[ToolCall], str]:
        mark = self._markers.mark
        scanner = Scanner(body, self._markers)
        is_opened = opener in self.dialects_by_opener
        calls = self._parse_calls(scanner, dialect, mark(pattern), needs_arguments=not is_opened)
        lacks_closer = bool(dialect.closer) and closer != mark(dialect.closer)
        # Text may follow calls only in a block that has an opener and nothing to close it.
        has_stray_text = bool(scanner.rest.strip()) and (bool(dialect.closer) or not is_opened)
        if has_stray_text or (lacks_closer and is_truncated):
            scanner.fail()
        is_malformed = pattern != dialect.call_pattern or scanner.is_malformed or lacks_closer
        has_opener = opener == mark(dialect.opener) and self._markers.has_marker_token(opener)
        # A call may name a tool that was not offered only if it is unmistakably a call (well
        # formed, and opened by a token such as `<tool_call>`) and `tool_choice` is "auto".
        may_be_any = has_opener and not (is_malformed or self.tools.is_restricted)
        if not (may_be_any or all(name in self.tools.allowed for name, _ in calls)):
            scanner.fail()
        return [self._tool_call(*call, dialect) for call in calls], scanner.rest

    def _parse_calls(
        self, scanner: Scanner, dialect: Dialect, pattern: str, needs_arguments: bool
    ) -> list[NameAndArguments]:
        is_json = dialect.argument_syntax == "json call"
        # Models that write JSON are free with lists, and with what goes between two calls.
        brackets = "[]" if is_json else dialect.brackets
        has_brackets = bool(brackets) and scanner.consume(brackets[0])
        before, after = pattern.split("$arguments")
        head = compile_call_pattern("{" if is_json else before, self._name_pattern)
        separators = (",", ";") if is_json else ((dialect.separator or "").strip(),)
        calls: list[NameAndArguments] = []
        while not calls or self._has_next_call(scanner, head, separators):
            if is_json:
                calls.append(_json_call(scanner.read_json(), needs_arguments) or scanner.fail())
            else:
                name = scanner.expect(head)["name"]
                calls.append((name, self._parse_arguments(scanner, dialect, name, after)))
                scanner.expect(compile_call_pattern(after))
                if dialect.separator is None:
                    break
        if has_brackets and not scanner.consume(brackets[1]):
            scanner.fail()
        return calls

    @staticmethod
    def _has_next_call(scanner: Scanner, head: re.Pattern[str], separators: Sequence[str]) -> bool:
        end_of_call = scanner.position
        any(map(scanner.consume, separators))
        if not head.match(scanner.text, scanner.position):
            scanner.position = end_of_call
            return False
        return True

    def _parse_arguments(
        self, scanner: Scanner, dialect: Dialect, name: str, call_end: str
    ) -> dict[str, Any]:
        syntax = dialect.argument_syntax
        if isinstance(syntax, LiteralSyntax):
            return LiteralParser(scanner, syntax).parse_arguments(self._schema(name))
        if isinstance(syntax, TagSyntax):
            return parse_tags(scanner, syntax, self._schema(name), call_end)
        arguments = scanner.read_json()
        return arguments if isinstance(arguments, dict) else scanner.fail()

    def _schema(self, name: str) -> Schema:
        schema: Schema = self.tools.allowed.get(name, {}).get("parameters") or {}
        with suppress(ArgumentError):  # A schema too large to inline still gives top-level types.
            return inline_references(schema)
        return schema

    @cached_property
    def _name_pattern(self) -> str:
        """A regex that matches a tool's name.

        The regex accepts any name without spaces, quotes, brackets or similar punctuation. It also
        accepts the exact name of each tool that the request offered.
        """
        unusual = [name for name in self.tools.allowed if not re.fullmatch(NAME_PATTERN, name)]
        return "|".join([*map(re.escape, sorted(unusual, key=len, reverse=True)), NAME_PATTERN])

    def _tool_call(self, name: str, arguments: dict[str, Any], dialect: Dialect) -> ToolCall:
        def unmark(value: Any, depth: int) -> Any:
            if depth >= MAX_JSON_DEPTH - 8:
                raise ValueError("a history could not hold arguments this deep")
            if isinstance(value, dict):
                return {unmark(key, depth): unmark(item, depth + 1) for key, item in value.items()}
            if isinstance(value, list):
                return [unmark(item, depth + 1) for item in value]
            return self._markers.unmark(value) if isinstance(value, str) else value

        arguments = unmark(arguments, 0)
        suffix = UNSORTED_ID_SUFFIX if dialect.sorts_keys and not _is_sorted(arguments) else ""
        return ToolCall(unmark(name, 0), arguments, f"call_{uuid.uuid4().hex[:24]}{suffix}")


def _is_sorted(value: object) -> bool:
    """Return whether the keys of each object are in the order that Jinja's `dictsort` gives."""
    if isinstance(value, dict):
        return [*value] == sorted(value, key=str.lower) and _is_sorted([*value.values()])
    return not isinstance(value, list) or all(map(_is_sorted, value))


def _json_call(call: object, needs_arguments: bool) -> NameAndArguments | None:
    if not isinstance(call, dict) or call.keys() - {*_NAME_KEYS, *_ARGUMENT_KEYS, *_OTHER_KEYS}:
        return None
    name = next((call[key] for key in _NAME_KEYS if key in call), None)
    absent: object = None if needs_arguments else {}
    arguments = next((call[key] for key in _ARGUMENT_KEYS if key in call), absent)
    if isinstance(arguments, str):
        arguments = parse_json(arguments)
    is_call = name and isinstance(name, str) and isinstance(arguments, dict)
    return (str(name), arguments) if is_call else None  # type: ignore[return-value]
