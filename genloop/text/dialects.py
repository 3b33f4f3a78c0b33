"""How model families mark reasoning and write tool calls."""

import json
import math
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from genloop.results import ToolCall

_QUOTE = '<|"|>'
_MAX_DEPTH = 64
_NAME = re.compile(r"\s*call:([^\s{}<>]+)\s*(?=\{)")
_KEY = re.compile(r"[^:{}\[\],<\"]+(?=:)")
_LITERAL = re.compile(
    r"true|false|null|None|True|False|-?\d{1,400}(\.\d+)?([eE][-+]?\d+)?", re.ASCII
)
_WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class Dialect:
    reasoning_open: tuple[str, ...]  # The bare marker first, then with any label that follows it.
    reasoning_close: str
    call_open: str
    call_close: str
    other_markers: tuple[str, ...]
    reasons_anywhere: bool  # Otherwise only at the start, since the marker may be plain text.
    parse_call: Callable[[str], tuple[str, dict[str, Any]]]  # Raises ValueError.
    write_call: Callable[[str, dict[str, Any]], str]

    @property
    def markers(self) -> tuple[str, ...]:
        ends = self.reasoning_close, self.call_open, self.call_close
        return self.reasoning_open[0], *ends, *self.other_markers

    def call(self, body: str) -> ToolCall | None:
        try:
            return ToolCall(*self.parse_call(body), f"call_{uuid.uuid4().hex[:24]}")
        except (ValueError, RecursionError):
            return None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


def parse_json(text: str) -> Any:
    return json.loads(text, parse_float=_finite, parse_constant=_finite)


def _parse_json_call(body: str) -> tuple[str, dict[str, Any]]:
    call = parse_json(body)
    if isinstance(call, dict) and call.keys() <= {"name", "arguments", "parameters", "id", "type"}:
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
        if name and isinstance(name, str) and isinstance(arguments, dict):
            return name, arguments
    raise ValueError("not a name with arguments")


def _write_json_call(name: str, arguments: dict[str, Any]) -> str:
    return f"\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n"


class _GemmaParser:
    """JSON's values, but with bare keys, and strings between quote tokens with no escapes."""

    def __init__(self, text: str, position: int) -> None:
        self.text, self.position = text, position

    def value(self, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            self.fail()
        if self.take("{"):
            return dict(self.items("}", lambda: (self.key(), self.value(depth + 1))))
        if self.take("["):
            return self.items("]", lambda: self.value(depth + 1))
        if (text := self.string()) is not None:
            return text
        literal = self.match(_LITERAL)
        return _WORDS[literal] if literal in _WORDS else parse_json(literal)

    def items(self, close: str, item: Callable[[], Any]) -> list[Any]:
        items: list[Any] = []
        while not self.take(close):
            if items and not self.take(","):
                self.fail()
            items.append(item())
        return items

    def key(self) -> str:
        quoted = self.string()
        key = self.match(_KEY).strip() if quoted is None else quoted
        return key if self.take(":") else self.fail()

    def string(self) -> str | None:
        if self.take(_QUOTE):
            start, end = self.position, self.text.index(_QUOTE, self.position)
            self.position = end + len(_QUOTE)
            return self.text[start:end]
        if self.text.startswith('"', self.position):
            text, self.position = json.JSONDecoder().raw_decode(self.text, self.position)
            return str(text)
        return None

    def take(self, symbol: str) -> bool:
        self.match(_SPACE)
        found = self.text.startswith(symbol, self.position)
        self.position += len(symbol) * found
        return found

    def match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self.text, self.position) or self.fail()
        self.position = found.end()
        return found[0]

    def fail(self) -> NoReturn:
        raise ValueError(f"unexpected text at character {self.position}")


def _parse_gemma_call(body: str) -> tuple[str, dict[str, Any]]:
    if not (head := _NAME.match(body)):
        raise ValueError("not call:NAME{...}")
    parser = _GemmaParser(body, head.end())
    arguments = parser.value()
    return (head[1], arguments) if not body[parser.position :].strip() else parser.fail()


def _write_gemma_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write_gemma_value(v)}" for key, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write_gemma_value, value)) + "]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else json.dumps(value)


GEMMA4 = Dialect(
    ("<|channel>", "<|channel>thought"),
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    (_QUOTE,),
    True,
    _parse_gemma_call,
    lambda name, arguments: f"call:{name}{_write_gemma_value(arguments)}",
)
CHATML = Dialect(
    ("<think>",),
    "</think>",
    "<tool_call>",
    "</tool_call>",
    (),
    False,
    _parse_json_call,
    _write_json_call,
)
