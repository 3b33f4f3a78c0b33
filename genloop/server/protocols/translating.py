"""Helpers that every protocol uses to read a request's messages, tools and prompt."""

import base64
import re
from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from genloop.server.interface import Body, ServedModel
from genloop.text.messages import Message, normalise
from genloop_models.errors import ArgumentError, ModelError
from genloop_models.package.media import MediaKind


def require_inline_media(messages: list[Any]) -> None:
    """Refuse any image or audio clip that is not a `data:` URL.

    Otherwise a client could make the server open a local file.
    """
    for _, source in normalise(messages)[1]:
        if not (isinstance(source, str) and re.match("data:", source, re.I)):
            raise ArgumentError(
                "An image or a clip must be a data: URL. The server fetches and opens nothing."
            )


def text_part(text: str) -> Body:
    return {"type": "text", "text": text}


def image_part(url: str) -> Body:
    return {"type": "image_url", "image_url": {"url": url}}


def omission_note(description: str) -> Body:
    """Return a text part that tells the model that some content, such as "An image", was omitted.

    Without this note, the model would guess at the content.
    """
    return text_part(f"[{description} was left out here, because you cannot read it.]")


def decode_text_file(data: str) -> str | None:
    """Decode a file that is given in base64 or as a `data:` URL. Return None if it is not text."""
    try:
        text = base64.b64decode(data.rpartition(",")[2]).decode("utf-8-sig")
    except ValueError:
        return None
    return text if text and not text.startswith("%PDF") and "\0" not in text else None


def file_part(name: str, text: str | None) -> Body:
    if text is None:
        return omission_note(f"The file {name}" if name else "A file")
    return text_part(f"{name}\n{text}" if name else text)


def parts_to_content(parts: list[Body]) -> str | list[Body]:
    """Join a message's content parts into one string if all are text, or else return them as is.

    The joining is done here because chat templates join parts in many ways, some with no separator.
    """
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


class HistoryBuilder:
    """Builds a list of messages in the OpenAI form, one piece at a time.

    A piece is some content, some reasoning, a tool call or a tool result.
    """

    def __init__(self, served: ServedModel) -> None:
        self._supports_media = served.handle.supports_media
        self._messages: list[Message] = []
        self.ignored_fields: list[str] = []

    def add(self, role: str, parts: list[Body]) -> None:
        """Append content parts to the last message if it has this role, or else to a new one."""
        self._current_message(role)["content"] += parts

    def add_reasoning(self, text: str) -> None:
        self._current_message("assistant").setdefault("thoughts", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Body) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._current_message("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str | None, parts: list[Body]) -> None:
        content: list[Body] = []
        readable = map(self._replace_unsupported_media, parts)
        for is_text, run in groupby(readable, lambda p: p["type"] == "text"):
            alike = list(run)
            content += [text_part("\n".join(p["text"] for p in alike))] if is_text else alike
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def finish(self) -> list[Message]:
        for message in self._messages:
            message["content"] = parts_to_content(message["content"])
            if thoughts := message.pop("thoughts", None):
                message["reasoning"] = "\n".join(thoughts)
        require_inline_media(self._messages)
        return self._messages

    def _replace_unsupported_media(self, part: Body) -> Body:
        """Replace an image or audio part of a tool result with a note, if the model cannot read it.

        An error would leave an agent stuck, since the result stays in its history for every retry.
        """
        kind: MediaKind = "image" if part["type"] == "image_url" else "audio"
        if part["type"] == "text" or self._supports_media(kind):
            return part
        if (name := f"tool_result.{kind}") not in self.ignored_fields:
            self.ignored_fields.append(name)
        return omission_note("An image" if kind == "image" else "A clip")

    def _current_message(self, role: str) -> Message:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def require_unique_tool_names(names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ArgumentError(f"Tools need distinct names, and {repeated[0]!r:.60} is repeated.")


def unenforced_strict_fields(options: Body, served: ServedModel) -> list[str]:
    """Return ["tools.strict"] if a tool's `strict` flag will be ignored, or else [].

    `strict` asks that a call's arguments match the tool's schema, which takes constrained decoding.
    A request gets constrained decoding only if it requires a tool call or sets an output format.
    """
    is_strict = any(tool.get("function", tool).get("strict") for tool in options.get("tools", ()))
    if is_strict and not served.handle.validate_options(options).is_constrained:
        return ["tools.strict"]
    return []


def tokenize_prompt(served: ServedModel, prompt: Any, options: Body) -> list[int]:
    """Return a prompt's token ids, even if they exceed the context length.

    `options` overrides the server's default generation options.
    """
    try:
        return served.handle.encode(prompt, served.settings.options | options)
    except ModelError as cause:
        # The chat template is known to work, so these messages are at fault.
        raise ArgumentError(str(cause)) from None


def tokenize_text(served: ServedModel, text: str, add_bos: bool) -> list[int]:
    """Tokenize plain text, without a chat template. A huge text raises TooLongError."""
    served.codec.check_token_limit(text)
    return served.codec.encode_text(text, add_bos)
