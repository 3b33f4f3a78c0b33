"""Choosing the part of a chat's cached sequence that its saved file may hold.

The sequence is that of the chat's last turn. It still has any message that was removed or edited
since, and whatever only that turn had, such as its own tools.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from genloop.engine.sequence import Sequence, common_length
from genloop.runtime.runtime import Runtime
from genloop.text.messages import has_parts
from genloop_models.errors import GenloopError


def shared_prefix(
    runtime: Runtime,
    cached: Sequence,
    state: Mapping[str, Any],
    attachments: Mapping[str, NDArray[Any]],
) -> Sequence:
    """The cached sequence, cut where it first differs from the messages that are being saved.

    The result shares its cache with the original, so it must only be read.
    """
    messages = [_with_sources(message, attachments) for message in state["messages"]]
    length = 0
    # Some templates mark thinking in the first turn, and a chat does not record that option.
    for thinking in (None, True, False):
        with suppress(GenloopError):  # Messages that cannot be rendered are saved with no cache.
            options = runtime.options({"tools": state["tools"], "thinking": thinking})
            rendered = runtime.engine.new_sequence()
            rendered.extend(*runtime.prompter.encode(messages, options, False))
            length = max(length, common_length(rendered.keys(), cached.keys()))
    return cached.prefix_view(length)


def _with_sources(message: dict[str, Any], attachments: Mapping[str, NDArray[Any]]) -> Any:
    """A saved message names the tensors of its media. This puts the media back."""

    def restored(part: dict[str, Any]) -> dict[str, Any]:
        if (kind := part["type"]) == "text":
            return part
        arrays = {key: attachments[name] for key, name in part[kind].items()}
        source = arrays["png"].tobytes() if "png" in arrays else arrays.get("samples", arrays)
        return {"type": kind, kind: source}

    if not has_parts(message):
        return message
    return message | {"content": [restored(part) for part in message["content"]]}
