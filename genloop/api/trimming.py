"""Dropping a chat's oldest turns so that it fits the context."""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import cache

from genloop.text.messages import role_of
from genloop.text.template import Message
from genloop_models.errors import TooLongError

# The first guess at how many turns fit. It errs on the high side, so that a chat that does fit is
# usually measured only once.
_CHARACTERS_PER_TOKEN = 6
_CHARACTERS_PER_MESSAGE = 24


def trim(
    messages: list[Message], count_tokens: Callable[[list[Message]], int], limit: int, target: int
) -> tuple[list[Message], int]:
    """The messages to keep, and how many turns were dropped. A turn begins with the user's message.

    Messages of up to `limit` tokens stay whole. Longer ones are cut to `target` tokens, but keep
    their system messages and their last turn. The search starts from the newest turn, so it never
    renders much more than the context holds, however long the chat is.
    """
    starts = [index for index, message in enumerate(messages) if role_of(message) == "user"]
    systems = [index for index, message in enumerate(messages) if role_of(message) == "system"]
    total = len(starts)
    if total < 2:
        return messages, 0

    def newest(turns: int) -> list[Message]:
        start = starts[-turns] if turns < total else 0
        return [messages[index] for index in systems if index < start] + messages[start:]

    @cache
    def length(turns: int) -> float:
        try:
            return count_tokens(newest(turns))
        except TooLongError:
            return math.inf

    turns = _turns_within(messages, limit * _CHARACTERS_PER_TOKEN)
    while length(turns) <= limit:
        if turns == total:
            return messages, 0
        turns = min(turns * 2, total)
    kept = max(bisect_right(range(1, turns), float(target), key=length), 1)
    return newest(kept), total - kept


def _turns_within(messages: list[Message], characters: int) -> int:
    """How many of the newest turns have about that much text. At least one."""
    turns = 0
    for message in reversed(messages):
        characters -= len(str(message.get("content"))) + _CHARACTERS_PER_MESSAGE
        turns += role_of(message) == "user"
        if characters < 0 and turns:
            break
    return turns
