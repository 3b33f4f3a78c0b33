"""Checking messages in the OpenAI form, and putting them as chat templates take them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from genloop.text.scanner import parse_json
from genloop.text.template import Message
from genloop.text.tools import json_copy
from genloop_models.errors import ArgumentError, TooLongError

MAX_MESSAGES = 4096
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # Templates disagree on the name.

_ROLES = ("system", "user", "assistant", "tool")
_PART_TYPES = ("text", "image", "image_url")
_BARE_IMAGE = {"type": "image"}


def normalise(messages: Sequence[object]) -> tuple[list[Message], list[Any]]:
    """Copies of the messages, in which each image is a bare part, and the images in order."""
    if len(messages) > MAX_MESSAGES:
        raise TooLongError(f"There are {len(messages):,} messages; the limit is {MAX_MESSAGES:,}.")
    images: list[Any] = []
    normalised = [_message(message, f"messages[{i}]", images) for i, message in enumerate(messages)]
    return link_results(normalised), images


def steps(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results of tools that follow it."""
    starts = [i for i, message in enumerate(messages) if i == 0 or message["role"] != "tool"]
    for start, end in pairwise([*starts, len(messages)]):
        yield messages[start], messages[start + 1 : end]


def link_results(messages: list[Message]) -> list[Message]:
    """Give every call an id, and every result its call's id and name. This changes the messages.

    Results are put in the order of their calls, which is all that many templates show of the link.
    A result with no id answers the first call of its name, or of any name, that has no result.
    """
    linked: list[Message] = []
    calls: dict[str, Message] = {}
    for message, results in steps(messages):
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
        if not any(isinstance(result["content"], list) for result in results):  # Images keep order.
            results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(order)))
        linked += [message, *results]
    return linked


def with_images(messages: Sequence[Any], images: Sequence[Any]) -> list[Any]:
    """The images fill the parts that have none, as in transformers, or else go before the text
    of the last message from the user.
    """
    present = [p for m in messages if isinstance(m, Mapping) and has_parts(m) for p in m["content"]]
    if present.count(_BARE_IMAGE) == len(images):
        given = ({"type": "image", "image": image} for image in images)
        return [
            {**m, "content": [next(given) if p == _BARE_IMAGE else p for p in m["content"]]}
            if isinstance(m, Mapping) and has_parts(m)
            else m
            for m in messages
        ]
    index = max((i for i, m in enumerate(messages) if role_of(m) == "user"), default=None)
    if index is None:
        raise ArgumentError("images need a user message to go with.")
    content = messages[index].get("content") or []
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    parts = [*({"type": "image", "image": image} for image in images), *parts]
    return [*messages[:index], {**messages[index], "content": parts}, *messages[index + 1 :]]


def flatten(message: Message, image_token: str) -> Message:
    """For templates that take only text as content."""
    if isinstance(message["content"], str):
        return message
    return message | {"content": "\n".join(p.get("text", image_token) for p in message["content"])}


def has_parts(message: Mapping[str, Any]) -> bool:
    """A tool's reply may be any JSON, so there a list must prove that it is one of parts."""
    if not isinstance(content := message.get("content"), list | tuple):
        return False
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in content]
    if role_of(message) == "tool":
        return bool(kinds) and all(kind in _PART_TYPES for kind in kinds)
    return None not in kinds


def role_of(message: object) -> object:
    role = message.get("role") if isinstance(message, Mapping) else None
    return (
        {"developer": "system", "model": "assistant"}.get(role, role)
        if isinstance(role, str)
        else None
    )


def _message(message: object, where: str, images: list[Any]) -> Message:
    if not isinstance(message, Mapping) or role_of(message) not in _ROLES:
        raise ArgumentError(f"{where} must be a mapping whose role is one of {', '.join(_ROLES)}.")
    rest = {key: value for key, value in message.items() if key != "content" and value is not None}
    copy: Message = json_copy(rest, where) | {"role": role_of(message)}
    for key in ("name", "tool_call_id", *REASONING_KEYS):
        if not isinstance(copy.get(key, ""), str):
            raise ArgumentError(f"{where}.{key} must be text.")
    if calls := copy.pop("tool_calls", None):
        listed = calls if isinstance(calls, list) else [None]
        copy["tool_calls"] = [_call(call, f"{where}.tool_calls") for call in listed]
    if reasoning := next(filter(None, map(copy.get, REASONING_KEYS)), None):
        copy |= dict.fromkeys(REASONING_KEYS, reasoning)
    else:
        copy.pop("reasoning", None)
    content: Any = message.get("content")
    if has_parts(message):
        content = [_part(part, f"{where}.content[{i}]", images) for i, part in enumerate(content)]
    elif content is None and copy["role"] == "assistant":
        content = ""
    elif not isinstance(content, str) and copy["role"] == "tool":
        content = json.dumps(json_copy(content, f"{where}.content"), ensure_ascii=False)
    elif not isinstance(content, str):
        raise ArgumentError(
            f"{where}.content must be text or a list of parts, not {content!r:.60}."
        )
    return copy | {"content": content}


def _part(part: Mapping[str, Any], where: str, images: list[Any]) -> Message:
    if part["type"] == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if part["type"] not in ("image", "image_url"):
        raise ArgumentError(
            f"{where} must be a text or an image part; its type is {part['type']!r:.40}."
        )
    source = next(
        (part[k] for k in ("image_url", "image", "url", "path") if part.get(k) is not None), None
    )
    if source is None:
        raise ArgumentError(f"{where} has no image. Put one in it, or give one each as images.")
    images.append(source.get("url", source) if isinstance(source, Mapping) else source)
    return {"type": "image"}


def _call(call: object, where: str) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not (isinstance(call, dict) and function and isinstance(name, str)):
        raise ArgumentError(f"Each of {where} needs a function's name, and its arguments.")
    if not isinstance(call.get("id") or "", str):
        raise ArgumentError(f"The id of each of {where} must be text.")
    arguments = _arguments(function.get("arguments") or {}, where)
    function = {"name": name, "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}


def _arguments(given: object, where: str) -> Message:
    """Templates need an object. Text that is not one, as when it was cut off, is put in one."""
    if isinstance(given, dict):
        return given
    if not isinstance(given, str):
        raise ArgumentError(f"The arguments of each of {where} must be an object, or JSON text.")
    try:
        parsed = json_copy(parse_json(given), where) if given.strip() else {}
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"unparsed_arguments": given}
