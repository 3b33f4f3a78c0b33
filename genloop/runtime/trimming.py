"""Drops a chat's oldest turns so that the chat fits the context."""

import math
from collections.abc import Callable
from functools import cache
from itertools import count

from genloop.text.messages import Message, role_of
from genloop_models.errors import TooLongError

# These give a first guess at how many turns fit. The guess errs on the high side, so that a chat
# that does fit is usually tokenized only once.
_CHARACTERS_PER_TOKEN = 6
_CHARACTERS_PER_MESSAGE = 24
_INTERPOLATIONS = 4


def trim(
    messages: list[Message], count_tokens: Callable[[list[Message]], int], limit: int, target: int
) -> tuple[list[Message], int]:
    """Drop a chat's oldest turns if the chat is longer than `limit` tokens.

    Return the remaining messages and the number of dropped turns. Each user message starts a turn.
    An overlong chat is cut to `target` tokens, but always keeps its system messages and its last
    turn. Tokens are counted from the newest turn backwards, so a very long chat is never rendered
    much beyond `limit` tokens.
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
    kept = max(_most_within(length, turns, target), 1)
    return newest(kept), total - kept


def _most_within(length: Callable[[int], float], too_many: int, target: int) -> int:
    """Return the largest number of turns `n < too_many` for which `length(n) <= target`.

    `length(n)` counts the tokens in the newest `n` turns, and is slow because it renders the chat.
    To save calls, the first few guesses interpolate, as if all turns were equally long. Later
    guesses bisect.
    """
    fitting, fitting_length = 0, 0.0
    for guesses in count():
        if too_many - fitting <= 1:
            break
        share = (target - fitting_length) / (length(too_many) - fitting_length)
        share = share if guesses < _INTERPOLATIONS and length(too_many) < math.inf else 0.5
        guess = max(fitting + int((too_many - fitting) * share), fitting + 1)
        if length(guess) <= target:
            fitting, fitting_length = guess, length(guess)
        else:
            too_many = guess
    return fitting


def _turns_within(messages: list[Message], characters: int) -> int:
    """Return how many of the newest turns it takes to exceed `characters` characters of text.

    If the whole chat is shorter than that, return the total number of turns.
    """
    turns = 0
    for message in reversed(messages):
        characters -= len(str(message.get("content"))) + _CHARACTERS_PER_MESSAGE
        turns += role_of(message) == "user"
        if characters < 0 and turns:
            break
    return turns
