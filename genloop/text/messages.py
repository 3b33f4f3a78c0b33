"""Checking messages in the OpenAI form, and putting them as chat templates take them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from genloop.text.dialects import parse_json
from genloop.text.template import Message
from genloop.text.tools import json_copy
from genloop_models.errors import ArgumentError

MAX_MESSAGES = 4096

_ROLES = ("system", "user", "assistant", "tool")
_PART_TYPES = ("text", "image", "image_url")
_BARE_IMAGE = {"type": "image"}


def normalise(messages: Sequence[object]) -> tuple[list[Message], list[Any]]:
    """Copies of the messages, in which each image is a bare part, and the images in order."""
    if len(messages) > MAX_MESSAGES:
        raise ArgumentError(f"There are {len(messages):,} messages; the limit is {MAX_MESSAGES:,}.")
    images: list[Any] = []
    normalised = [_message(message, f"messages[{i}]", images) for i, message in enumerate(messages)]
    names = {
        c.get("id"): c["function"]["name"] for m in normalised for c in m.get("tool_calls", ())
    }
    for message in normalised:
        if message["role"] == "tool" and message.get("tool_call_id", "") in names:
            message.setdefault("name", names[message["tool_call_id"]])
    return normalised, images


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
    for key in ("name", "tool_call_id", "reasoning", "reasoning_content"):
        if not isinstance(copy.get(key, ""), str):
            raise ArgumentError(f"{where}.{key} must be text.")
    if calls := copy.pop("tool_calls", None):
        listed = calls if isinstance(calls, list) else [None]
        copy["tool_calls"] = [_call(call, f"{where}.tool_calls") for call in listed]
    # Templates disagree on the name.
    if reasoning := copy.get("reasoning") or copy.get("reasoning_content"):
        copy["reasoning"] = copy["reasoning_content"] = reasoning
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
    if (
        isinstance(call, dict)
        and isinstance(function, dict)
        and isinstance(call.get("id", ""), str)
    ):
        name, arguments = function.get("name"), function.get("arguments") or {}
        try:
            if isinstance(arguments, str):
                arguments = json_copy(parse_json(arguments), where)
        except (ValueError, RecursionError):
            arguments = None
        if isinstance(name, str) and isinstance(arguments, dict):
            identity = {"id": call["id"]} if "id" in call else {}
            return identity | {
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
    raise ArgumentError(
        f"Each of {where} needs a function's name, and its arguments as a JSON object."
    )
