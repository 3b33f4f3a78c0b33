"""Writes a chat's messages, media and KV cache to a file, and reads them back.

`saved.py` defines the file's format. Images and audio are stored as tensors, which the saved
messages refer to by name.
"""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from genloop.engine.sequence import Sequence, common_prefix_length
from genloop.runtime import saved
from genloop.runtime.media import load_media, map_media
from genloop.runtime.runtime import Runtime
from genloop.text.messages import Media, Message
from genloop.text.tool_calls.tools import json_copy
from genloop_models.errors import GenloopError
from genloop_models.media.images import load_image


class SavedChat(NamedTuple):
    """The settings and the messages of a chat, as its file stores them."""

    messages: list[Message]
    tools: Any
    trim: bool


def write(
    path: str | os.PathLike[str], runtime: Runtime, chat: SavedChat, last_turn: Sequence
) -> None:
    """Save a chat's messages and media to a file, with its KV cache if that is still in memory.

    `last_turn` holds the chat's tokens as of its latest reply. They are used to find the chat's KV
    cache in the runtime's prefix cache.
    """
    tensors: saved.Tensors = {}

    def store_media(media: Media) -> dict[str, str]:
        arrays = _as_arrays(load_media(media))
        names = {key: f"{media.kind}/{len(tensors)}/{key}" for key in arrays}
        tensors.update({names[key]: np.ascontiguousarray(arrays[key]) for key in arrays})
        return names

    messages = json_copy(map_media(chat.messages, store_media), "messages")
    state = {"messages": messages, "tools": chat.tools, "trim": chat.trim}
    with runtime.engine.locked(uses_weights=False):
        held, usable, _ = runtime.prefixes.find_longest_prefix(last_turn)
        prefix = None
        # Require an exact match. A partial match may be another user's chat, which must not leak.
        if held and usable and held.tokens == last_turn.tokens:
            whole = map_media(messages, lambda media: _stored_source(media, tensors))
            # Edited or removed messages, and tools given for one turn, must stay out of the file.
            prefix = _shared_prefix(runtime, held, whole, chat.tools)
        saved.write(path, "chat", runtime, prefix, state, tensors)


@contextmanager
def read(
    path: str | os.PathLike[str], runtime: Runtime
) -> Iterator[tuple[SavedChat, Sequence | None]]:
    """Open a saved chat file, and yield the chat and a sequence that holds the chat's KV cache.

    The sequence is None if no cache was saved.
    """
    with saved.read(path, "chat", runtime) as (sequence, state, tensors):

        def restore_media(media: Media) -> Any:
            source = _stored_source(media, tensors)
            return load_image(source) if isinstance(source, bytes) else source

        messages = map_media(state["messages"], restore_media)
        yield SavedChat(messages, state["tools"], state["trim"]), sequence


def _shared_prefix(
    runtime: Runtime, cached: Sequence, messages: list[Message], tools: Any
) -> Sequence:
    """Return the part of a chat's cached tokens and KV cache that still matches its messages.

    `cached` dates from the chat's last turn, and the user may since have edited `messages` or
    `tools`. The result stops at the first token that differs. It shares the KV cache of `cached`,
    so treat it as read-only.
    """
    length = 0
    # With some chat templates, the `thinking` option changes the first turn's tokens. A chat does
    # not record which value was used, so try each.
    for thinking in (None, True, False):
        with suppress(GenloopError):  # Messages that cannot be rendered are saved with no cache.
            options = runtime.resolve_options({"tools": tools, "thinking": thinking})
            rendered = runtime.engine.new_sequence()
            rendered.extend(*runtime.prompt_encoder.encode(messages, options, False))
            length = max(length, common_prefix_length(rendered.prefix_keys(), cached.prefix_keys()))
    return cached.prefix_view(length)


def _as_arrays(decoded_media: Any) -> saved.Tensors:
    """Convert audio samples, image patches or a PIL image to named tensors for a saved chat."""
    if isinstance(decoded_media, np.ndarray):
        return {"samples": decoded_media}
    if isinstance(decoded_media, Mapping):
        return dict(decoded_media)
    content = io.BytesIO()
    try:
        decoded_media.save(content, "PNG")
    except OSError as cause:
        raise GenloopError(f"An image in the chat could not be stored: {cause}") from None
    return {"png": np.frombuffer(content.getvalue(), np.uint8)}


def _stored_source(media: Media, tensors: saved.Tensors) -> Any:
    """Return the data of one image or audio clip from a saved chat's `tensors`.

    Audio comes back as samples. An image comes back as PNG bytes, or as patches if the user
    supplied patches.
    """
    # In a saved message, `media.source` holds tensor names in place of the data.
    arrays = {key: tensors[name] for key, name in media.source.items()}
    return arrays["png"].tobytes() if "png" in arrays else arrays.get("samples", arrays)
