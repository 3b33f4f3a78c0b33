"""Learns a model's chat format by rendering made-up conversations through its template."""

import hashlib
import json
import re
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from genloop.results import ToolCall
from genloop.text.markers import MarkerCodes, find_marker_tokens, join_syntax_strings
from genloop.text.messages import REASONING_KEYS, Message
from genloop.text.templates.template import ChatTemplate
from genloop.text.tokenizer import Tokenizer
from genloop.text.tool_calls import dialects
from genloop.text.tool_calls.calls import (
    UNSORTED_ID_SUFFIX,
    CallParser,
    text_around_arguments,
    write_calls,
)
from genloop.text.tool_calls.dialects import Dialect, ReasoningSyntax
from genloop.text.tool_calls.tools import ToolPolicy

_QUESTION, _THOUGHT, _ANSWER, _RESULT = (f"genloop {word}" for word in "QTAR")
_USER_MESSAGE = {"role": "user", "content": _QUESTION}
_CALL = ToolCall("genloop_probe", {"count": 3, "flags": [True], "place": "Oslo"}, "call_1")
_TYPES: dict[str, Message] = {
    "count": {"type": "integer"},
    "flags": {"type": "array", "items": {"type": "boolean"}},
    "place": {"type": "string"},
}
PROBE_TOOL: Message = {
    "type": "function",
    "function": {
        "name": _CALL.name,
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {key: schema | {"description": "A."} for key, schema in _TYPES.items()},
            "required": ["place"],
        },
    },
}
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class CallFormat:
    """A model's tool-call syntax, and what its chat template requires of tool calls in messages.

    For example, some templates need the arguments as a JSON string instead of a dict.
    """

    dialect: Dialect = dialects.HERMES
    is_known: bool = True  # False if the template shows a syntax that genloop does not know.
    declares_tools: bool = False
    prints_calls: bool = False
    turn_end_id: int | None = None  # The token that the template puts after a turn's calls.
    wants_short_ids: bool = False  # Mistral's templates want call ids of nine letters and digits.
    wants_text_arguments: bool = False  # As JSON text, in place of a dict.
    wants_null_content: bool = False  # None, in place of "", in a message that has only calls.

    def adapt(self, message: Message) -> Message:
        """Copy a message, converting its tool calls to the form that the chat template expects.

        For example, some templates need arguments as JSON text, or call ids of nine characters.
        """
        adapted = dict(message)
        if "tool_call_id" in message:
            adapted["tool_call_id"] = self._adapt_id(message["tool_call_id"])
        if "tool_calls" in message:
            adapted["tool_calls"] = [self._adapt_call(call) for call in message["tool_calls"]]
            if self.wants_null_content:
                adapted["content"] = message["content"] or None
        return adapted

    def _adapt_call(self, call: Message) -> Message:
        function = dict(call["function"])
        if self.wants_text_arguments:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        elif call["id"].endswith(UNSORTED_ID_SUFFIX) and self.dialect.sorts_keys:
            function["arguments"] = _to_ordered_dicts(function["arguments"])
        return call | {"id": self._adapt_id(call["id"]), "function": function}

    def _adapt_id(self, id_: str) -> str:
        if not self.wants_short_ids or _SHORT_ID.fullmatch(id_):
            return id_
        return hashlib.sha256(ascii(id_).encode()).hexdigest()[:9]


class ChatFormat:
    """How a model delimits its turns, reasoning and tool calls.

    Each property is computed on first use, so that loading a model renders no template.
    """

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None) -> None:
        self.tokenizer = tokenizer
        self.template = template

    @cached_property
    def reasoning(self) -> ReasoningSyntax:
        return _find_reasoning(self.template, self.tokenizer)

    @cached_property
    def call_format(self) -> CallFormat:
        return _find_call_format(self.template, self.tokenizer)

    @cached_property
    def marker_tokens(self) -> dict[int, str]:
        """The chat format's marker tokens, such as `<|im_end|>` and `<think>`, as {id: string}.

        Text inside a message must never be encoded as a marker token.
        """
        return _find_markers(self.template, self.tokenizer)

    @cached_property
    def turn_end_id(self) -> int | None:
        """The id of the token that ends an assistant's turn, or None if the template shows none."""
        return _find_turn_end(self.template, self.tokenizer) if self.template else None

    def ends_turn(self, token: int, has_tools: bool) -> bool:
        """Return whether the template ends an assistant's turn with this token.

        If `has_tools` is true, the token that ends a turn of tool calls counts too.
        """
        if token not in self.tokenizer.added_tokens:
            return False
        return token == self.turn_end_id or (has_tools and token == self.call_format.turn_end_id)


def _find_call_format(template: ChatTemplate | None, tokenizer: Tokenizer) -> CallFormat:
    """Detect a model's tool-call syntax (dialect), by rendering a made-up call and parsing it.

    If the template prints no call, choose a dialect whose opening delimiter appears in the template
    or the tokenizer.
    """
    if template is None:
        return CallFormat(_dialect_from_opener("", tokenizer) or dialects.HERMES)
    prompt = template.try_render([_USER_MESSAGE], [PROBE_TOOL])
    found = CallFormat(declares_tools=_CALL.name in prompt)
    for null_content, text_arguments, short_ids in product((False, True), repeat=3):
        trial = replace(
            found,
            prints_calls=True,
            wants_short_ids=short_ids,
            wants_text_arguments=text_arguments,
            wants_null_content=null_content,
        )
        printed = _printed_call(template, trial, prompt)
        if printed and (reading := _identify_dialect(printed)):
            dialect, rest = reading
            turn_end = _leading_marker_id(rest, tokenizer)
            closer = _find_reasoning(template, tokenizer).closer
            if tokenizer.added_tokens.get(turn_end or 0) == closer:
                turn_end = None
            return replace(trial, dialect=dialect, turn_end_id=turn_end)
        if printed and not found.prints_calls:
            found = trial
    named = _dialect_from_opener(prompt + template.source, tokenizer)
    is_known = not found.prints_calls and (named is not None or not found.declares_tools)
    return replace(found, dialect=named or dialects.HERMES, is_known=is_known)


def _find_reasoning(template: ChatTemplate | None, tokenizer: Tokenizer) -> ReasoningSyntax:
    """Detect which reasoning delimiters a model uses.

    The template's source is searched first, and then the tokenizer's added tokens. The default is
    `<think>` and `</think>`.
    """
    source, syntaxes = template.source if template else "", dialects.REASONING_SYNTAXES
    named = [s for s in syntaxes if (s.opener if s.header else s.closer) in source]
    added = set(tokenizer.added_tokens.values())
    held = [s for s in syntaxes if {*(s.header or ()), s.closer} <= added]
    return [*named, *held, dialects.THINK][0]


def _find_turn_end(template: ChatTemplate, tokenizer: Tokenizer) -> int | None:
    """Return the id of the token that ends an assistant's turn, such as `<|im_end|>`, or None.

    Render a made-up chat, and take the first special or tag-like token after the assistant's text,
    ignoring reasoning tags. Some templates have no end-of-turn token. For those, the result is the
    token that opens the user's next turn, such as `<|user|>`.
    """
    answer = {"role": "assistant", "content": _ANSWER} | dict.fromkeys(REASONING_KEYS, _THOUGHT)
    closer = _find_reasoning(template, tokenizer).closer
    for messages in ([_USER_MESSAGE, answer], [_USER_MESSAGE, answer, _USER_MESSAGE]):
        text = template.try_render(messages, add_generation_prompt=False)
        before, _, after = text.partition(_ANSWER)
        after_thought = find_marker_tokens(closer + before.partition(_THOUGHT)[2], tokenizer)
        ends = _marker_ids_in_order(after.partition(_QUESTION)[0], tokenizer)
        if ends := [id_ for id_ in ends if id_ not in after_thought]:
            return ends[0]
        if find_marker_tokens(after, tokenizer):
            break
    return None


def _find_markers(template: ChatTemplate | None, tokenizer: Tokenizer) -> dict[int, str]:
    """Return a chat format's marker tokens, such as `<|im_end|>` and `<think>`, as {id: string}.

    Every special token is a marker. So are the added tokens used by the template, or by a known
    tool-call or reasoning syntax. Text inside a message must never be encoded as a marker.
    """
    special = tokenizer.special_tokens
    ordinary = [text for id_, text in tokenizer.added_tokens.items() if id_ not in special]
    if not ordinary:
        return special
    # A template may build a marker from the name of a role, which its source would not show.
    built = [t for t in ordinary if re.search(r"system|user|assistant|tool|\||｜", t, re.I)]
    texts = [*built, join_syntax_strings([*dialects.DIALECTS, *dialects.REASONING_SYNTAXES])]
    if template:
        texts += [template.source, *template.named_tokens.values()]
    return special | find_marker_tokens("\n".join(texts), tokenizer)


def prints_documents(template: ChatTemplate, has_tools: bool) -> bool:
    """Return whether the chat template prints RAG `documents`, in a chat with or without tools."""
    tools, documents = [PROBE_TOOL] if has_tools else [], [{"title": _QUESTION, "text": _ANSWER}]
    bare = template.try_render([_USER_MESSAGE], tools)
    return template.try_render([_USER_MESSAGE], tools, documents=documents) not in ("", bare)


def prints_media_in_tool_result(template: ChatTemplate, call_format: CallFormat, kind: str) -> bool:
    """Return whether the template prints a placeholder for "image" or "audio" in a tool result."""
    text = {"type": "text", "text": _RESULT}
    without, with_media = (
        template.try_render(_tool_call_conversation(call_format, parts), [PROBE_TOOL])
        for parts in ([text], [text, {"type": kind}])
    )
    prints_as_data = re.search(rf"['\"]{kind}['\"]\}}", with_media)
    return _RESULT in with_media and with_media != without and not prints_as_data


def _to_ordered_dicts(value: Any) -> Any:
    """Copy a JSON value, turning each dict into an OrderedDict, which templates will not sort.

    Some templates sort a tool call's arguments with `dictsort`. The prompt would then differ from
    what the model generated, and miss the prefix cache. genloop's `dictsort` skips an OrderedDict.
    """
    if isinstance(value, dict):
        return OrderedDict((key, _to_ordered_dicts(item)) for key, item in value.items())
    return [*map(_to_ordered_dicts, value)] if isinstance(value, list) else value


def _tool_call_conversation(call_format: CallFormat, result: object) -> list[Message]:
    """Return a made-up conversation: a question, a tool call, and `result` as the tool's output."""
    function = {"name": _CALL.name, "arguments": _CALL.arguments}
    calls = [{"id": _CALL.id, "type": "function", "function": function}]
    messages: list[Message] = [
        _USER_MESSAGE,
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "name": _CALL.name, "tool_call_id": _CALL.id, "content": result},
    ]
    return [call_format.adapt(message) for message in messages]


def _printed_call(template: ChatTemplate, call_format: CallFormat, prompt: str) -> str:
    """Return the text that a chat template prints for a made-up tool call, or "" if none.

    `prompt` is the rendered chat up to the point where the assistant starts to write. It ends with
    a role header, such as `<|im_start|>assistant`, which is left out of the result.
    """
    messages = _tool_call_conversation(call_format, _RESULT)
    for length in (3, 2):
        text = template.try_render(messages[:length], [PROBE_TOOL], add_generation_prompt=False)
        turn = text.partition(_QUESTION)[2].partition(_RESULT)[0]
        if _CALL.arguments["place"] in turn:
            return turn.removeprefix(prompt.partition(_QUESTION)[2].rstrip())
    return ""


def _identify_dialect(printed: str) -> tuple[Dialect, str] | None:
    """Identify the syntax (`Dialect`) of a sample tool call that a chat template printed.

    Return the dialect and the text after the call, or None if no known dialect fits.
    """
    tools = ToolPolicy.from_options([PROBE_TOOL], "auto", is_parallel=True)
    readings: list[tuple[bool, int, int, Dialect, str]] = []
    for dialect in dialects.DIALECTS:
        parser = CallParser([dialect], MarkerCodes({}), tools)
        text, call_end = printed, text_around_arguments("", dialect)[1]
        if dialect.separator == "" and dialect.closer not in printed:
            # DeepSeek-R1's template forgets the closer of a block that has one call.
            text = printed.replace(call_end, call_end + dialect.closer, 1)
        if (rest := _text_after_call(text, dialect, parser)) is not None:
            # Parsing is lenient, so several dialects may fit. Prefer one that reproduces `printed`.
            written = write_calls([(_CALL.name, _CALL.arguments)], dialect)
            differs = "".join(written.split()) not in "".join(printed.split())
            readings.append((differs, len(rest), len(readings), dialect, rest))
    return min(readings)[3:] if readings else None


def _text_after_call(printed: str, dialect: Dialect, parser: CallParser) -> str | None:
    text = printed.lstrip()
    starts = [(start, text) for start in parser.dialects_by_prefix if text.startswith(start)]
    openers = [opener for opener in parser.dialects_by_opener if opener in text]
    starts += [(opener, text.partition(opener)[2]) for opener in openers]
    for start, body in starts:
        # With no closer, the call ends at some bracket, and the template's next turn follows.
        for end in re.finditer(re.escape(dialect.closer) or r"(?<=[}\])>])", body[:4096]):
            try:
                calls, _ = parser.parse(start, body[: end.start()], dialect.closer, False)
            except ValueError:
                continue
            if calls == [_CALL]:
                return body[end.end() :]
    return None


def _dialect_from_opener(text: str, tokenizer: Tokenizer) -> Dialect | None:
    """Guess a model's tool-call syntax (dialect) from a known opening tag, such as `<tool_call>`.

    Search `text` first, and then the tokenizer's added tokens. Return None if neither has such a
    tag. `text` may be the chat template's source, for example.
    """
    opened = [dialect for dialect in dialects.DIALECTS if dialect.opener]
    if named := [dialect for dialect in opened if dialect.opener in text]:
        return max(named, key=lambda dialect: _count_tags_in(text, dialect))
    added = set(tokenizer.added_tokens.values())
    held = [dialect for dialect in opened if dialect.opener in added]
    return max(held, key=lambda dialect: _has_own_token(dialect, added), default=None)


def _count_tags_in(text: str, dialect: Dialect) -> int:
    tags = set(re.findall(r"<[^<>$\s]+|\[[A-Z_]+\]", join_syntax_strings([dialect])))
    return sum(1 if tag in text else -1 for tag in tags)


def _has_own_token(dialect: Dialect, added: set[str]) -> bool:
    return any(tag in added for tag in re.findall(r"\[[A-Z_]+\]", dialect.call_pattern))


def _leading_marker_id(text: str, tokenizer: Tokenizer) -> int | None:
    """If `text` starts with a special or tag-like token, return the token's id, or else None."""
    ids = _marker_ids_in_order(text, tokenizer)
    return ids[0] if ids and text.lstrip().startswith(tokenizer.added_tokens[ids[0]]) else None


def _marker_ids_in_order(text: str, tokenizer: Tokenizer) -> Sequence[int]:
    spelt = find_marker_tokens(text, tokenizer)
    in_order = sorted(spelt, key=lambda id_: (text.index(spelt[id_]), -len(spelt[id_])))
    return [id_ for id_ in in_order if id_ < tokenizer.vocab_size]
