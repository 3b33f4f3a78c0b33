"""Validates chat messages in OpenAI's form, and normalises them for chat templates."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from genloop.text.tool_calls.scanner import parse_json
from genloop.text.tool_calls.tools import json_copy
from genloop_models.errors import ArgumentError, TooLongError
from genloop_models.package.media import ENCODER_FIELDS, MediaKind

Message = dict[str, Any]  # In OpenAI's form. Its parts, and tools, are dicts of this type too.

MAX_MESSAGES = 4096
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # Templates disagree on the name.

_ROLES = ("system", "user", "assistant", "tool")
# The types of part that hold media: those of transformers, of OpenAI and of vLLM.
_MEDIA_PARTS: dict[str, MediaKind] = {
    "image": "image",
    "image_url": "image",
    "audio": "audio",
    "input_audio": "audio",
    "audio_url": "audio",
}
_PART_TYPES = ("text", *_MEDIA_PARTS)


class Media(NamedTuple):
    """An image or an audio clip of a prompt, in whatever form the caller gave it."""

    kind: MediaKind
    source: Any


def normalise(messages: Sequence[object]) -> tuple[list[Message], list[Media]]:
    """Validate chat messages and convert them to one standard form.

    Return copies of the messages, and their images and audio clips in order of appearance. In the
    copies, each image or clip is replaced by a placeholder part, such as `{"type": "image"}`.
    """
    if len(messages) > MAX_MESSAGES:
        raise TooLongError(f"There are {len(messages):,} messages; the limit is {MAX_MESSAGES:,}.")
    media: list[Media] = []
    normalised = [_normalise_message(m, f"messages[{i}]", media) for i, m in enumerate(messages)]
    return link_tool_results(normalised), media


def group_with_tool_results(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Yield each message together with the tool results that directly follow it."""
    starts = [i for i, message in enumerate(messages) if i == 0 or message["role"] != "tool"]
    for start, end in pairwise([*starts, len(messages)]):
        yield messages[start], messages[start + 1 : end]


def link_tool_results(messages: list[Message]) -> list[Message]:
    """Match each tool result to its tool call.

    The messages are changed in place: every call gets an id, and every result gets the id and name
    of its call. A result with no id is matched to the first unmatched call of the same name, or
    else to the first unmatched call.

    In the returned list, results are in the order of their calls, because many templates rely on
    order alone.
    """
    linked: list[Message] = []
    calls: dict[str, Message] = {}
    for message, results in group_with_tool_results(messages):
        own = message.get("tool_calls", [])
        for index, call in enumerate(own):
            call["id"] = call.get("id") or f"call_{len(linked)}_{index}"
            calls[call["id"]] = call
        answered = {result.get("tool_call_id") for result in results}
        waiting = [call for call in own if call["id"] not in answered]
        for result in results:
            if waiting and not result.get("tool_call_id"):
                named = [c for c in waiting if c["function"]["name"] == result.get("name")]
                waiting.remove(call := (named or waiting)[0])
                result["tool_call_id"] = call["id"]
            if result.get("tool_call_id") in calls:
                result.setdefault("name", calls[result["tool_call_id"]]["function"]["name"])
        order = {call["id"]: index for index, call in enumerate(own)}
        if not any(isinstance(result["content"], list) for result in results):  # Media keep order.
            results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(order)))
        linked += [message, *results]
    return linked


def prepend_system_prompt(messages: list[Message], system: str | None) -> list[Message]:
    """Prepend `system` to the leading system message, or add such a message if there is none."""
    if not system:
        return messages
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return [first | {"content": join_contents(system, first["content"])}, *rest]


def join_contents(first: Any, second: Any) -> Any:
    """Concatenate two message contents, each a string or a list of parts."""
    if not (first and second):
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [*as_parts(first), *as_parts(second)]


def as_parts(content: Any) -> list[Message]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def attach_media(messages: Sequence[Any], media: Sequence[Media]) -> list[Any]:
    """Insert separately passed images and audio clips into the messages.

    If the messages have exactly one `{"type": "image"}` placeholder per image, the images fill the
    placeholders in order, as in transformers. Otherwise the images go at the start of the last user
    message. Audio clips are placed by the same rule, after any images that were put at the start.
    """
    for kind in reversed(ENCODER_FIELDS):
        if parts := [{"type": kind, kind: item.source} for item in media if item.kind == kind]:
            messages = _insert_media_parts(messages, parts, kind)
    return list(messages)


def _insert_media_parts(
    messages: Sequence[Any], parts: list[Message], kind: MediaKind
) -> list[Any]:
    bare = {"type": kind}
    present = [p for m in messages if isinstance(m, Mapping) and has_parts(m) for p in m["content"]]
    if present.count(bare) == len(parts):
        given = iter(parts)
        return [
            {**m, "content": [next(given) if p == bare else p for p in m["content"]]}
            if isinstance(m, Mapping) and has_parts(m)
            else m
            for m in messages
        ]
    index = max((i for i, m in enumerate(messages) if role_of(m) == "user"), default=None)
    if index is None:
        raise ArgumentError("images and audio need a user message to go with.")
    content = messages[index].get("content") or []
    own = content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]
    changed = {**messages[index], "content": [*parts, *own]}
    return [*messages[:index], changed, *messages[index + 1 :]]


def flatten_content(message: Message, placeholders: Mapping[MediaKind, str]) -> Message:
    """Join a message's parts into one string, for templates that take only text.

    Each image or audio clip becomes the string of its placeholder token.
    """
    if isinstance(message["content"], str):
        return message
    texts = (part.get("text", placeholders.get(part["type"], "")) for part in message["content"])
    return message | {"content": "\n".join(texts)}


def has_parts(message: Mapping[str, Any]) -> bool:
    """Return whether a message's content is a list of content parts, such as text and images.

    A tool may return a list that is just data, such as `[{"type": "hotel"}]`. A tool result
    therefore counts as parts only if every item has a known part type, such as "text".
    """
    if not isinstance(content := message.get("content"), list | tuple):
        return False
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in content]
    if role_of(message) == "tool":
        return bool(kinds) and all(kind in _PART_TYPES for kind in kinds)
    return None not in kinds


def role_of(message: object) -> object:
    role = message.get("role") if isinstance(message, Mapping) else None
    aliases = {"developer": "system", "model": "assistant"}
    return aliases.get(role, role) if isinstance(role, str) else None


def _normalise_message(message: object, path: str, media: list[Media]) -> Message:
    if not isinstance(message, Mapping) or role_of(message) not in _ROLES:
        raise ArgumentError(f"{path} must be a mapping whose role is one of {', '.join(_ROLES)}.")
    rest = {key: value for key, value in message.items() if key != "content" and value is not None}
    copy: Message = json_copy(rest, path) | {"role": role_of(message)}
    for key in ("name", "tool_call_id", *REASONING_KEYS):
        if not isinstance(copy.get(key, ""), str):
            raise ArgumentError(f"{path}.{key} must be text.")
    if calls := copy.pop("tool_calls", None):
        listed = calls if isinstance(calls, list) else [None]
        copy["tool_calls"] = [_normalise_tool_call(call, f"{path}.tool_calls") for call in listed]
    if reasoning := next(filter(None, map(copy.get, REASONING_KEYS)), None):
        copy |= dict.fromkeys(REASONING_KEYS, reasoning)
    else:
        copy.pop("reasoning", None)
    content: Any = message.get("content")
    if has_parts(message):
        content = [_normalise_part(p, f"{path}.content[{i}]", media) for i, p in enumerate(content)]
    elif content is None and copy["role"] == "assistant":
        content = ""
    elif not isinstance(content, str) and copy["role"] == "tool":
        content = json.dumps(json_copy(content, f"{path}.content"), ensure_ascii=False)
    elif not isinstance(content, str):
        raise ArgumentError(f"{path}.content must be text or a list of parts, not {content!r:.60}.")
    return copy | {"content": content}


def _normalise_part(part: Mapping[str, Any], path: str, media: list[Media]) -> Message:
    if part["type"] == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if part["type"] == "text" or part["type"] not in _PART_TYPES:
        raise ArgumentError(
            f"{path} must be a text, an image or an audio part; its type is {part['type']!r:.40}."
        )
    kind = _MEDIA_PARTS[part["type"]]
    media.append(Media(kind, _media_source(part, kind, path)))
    return {"type": kind}


def _media_source(part: Mapping[str, Any], kind: MediaKind, path: str) -> Any:
    if part["type"] == "input_audio":
        match part.get("input_audio"):
            # This is never a path. Its `format` is not needed, since the content shows that.
            case {"data": str(data)}:
                return data if data.startswith("data:") else f"data:audio/*;base64,{data}"
        raise ArgumentError(f"{path}.input_audio needs data: the file's content, in base64.")
    keys = (f"{kind}_url", kind, "url", "path")
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    if source is None:
        option = "images" if kind == "image" else "audio"
        raise ArgumentError(f"{path} has no {kind}. Put one in it, or give one each as {option}.")
    return source.get("url", source) if isinstance(source, Mapping) else source


def _normalise_tool_call(call: object, path: str) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not (isinstance(call, dict) and function and isinstance(name, str)):
        raise ArgumentError(f"Each of {path} needs a function's name, and its arguments.")
    if not isinstance(call.get("id") or "", str):
        raise ArgumentError(f"The id of each of {path} must be text.")
    arguments = _normalise_arguments(function.get("arguments") or {}, path)
    function = {"name": name, "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}


def _normalise_arguments(arguments: object, path: str) -> Message:
    """Convert a tool call's arguments to the dict that chat templates need.

    `arguments` is a dict or JSON text. Text that is not a JSON object, such as truncated JSON, is
    kept under the key `unparsed_arguments`. `path` names the call's field in error messages.
    """
    if isinstance(arguments, dict):
        return arguments
    if not isinstance(arguments, str):
        raise ArgumentError(f"The arguments of each of {path} must be an object, or JSON text.")
    try:
        parsed = json_copy(parse_json(arguments), path) if arguments.strip() else {}
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"unparsed_arguments": arguments}
