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
    messages: list[Message],
    count_tokens: Callable[[list[Message]], int],
    max_tokens: int,
    trim_to_tokens: int,
) -> tuple[list[Message], int]:
    """Drop a chat's oldest turns if the chat is longer than `max_tokens` tokens.

    Such a chat is cut to at most `trim_to_tokens` tokens, except that its system messages and last
    turn are always kept. A turn is a user message and everything up to the next one.

    Return the remaining messages and the number of turns dropped.
    """
    starts = [index for index, message in enumerate(messages) if role_of(message) == "user"]
    systems = [index for index, message in enumerate(messages) if role_of(message) == "system"]
    total = len(starts)
    if total < 2:
        return messages, 0

    def newest(num_turns: int) -> list[Message]:
        start = starts[-num_turns] if num_turns < total else 0
        return [messages[index] for index in systems if index < start] + messages[start:]

    @cache
    def length(num_turns: int) -> float:
        try:
            return count_tokens(newest(num_turns))
        except TooLongError:
            return math.inf

    # Rendering a very long chat is slow. Start with about `max_tokens` of the newest turns, and
    # double the number of turns until they no longer fit.
    turns = _turns_to_exceed(messages, max_tokens * _CHARACTERS_PER_TOKEN)
    while length(turns) <= max_tokens:
        if turns == total:
            return messages, 0
        turns = min(turns * 2, total)
    kept = max(_max_turns_that_fit(length, turns, trim_to_tokens), 1)
    return newest(kept), total - kept


def _max_turns_that_fit(
    count_tokens: Callable[[int], float], upper_bound: int, max_tokens: int
) -> int:
    """Return how many of a chat's newest turns fit in `max_tokens` tokens.

    `count_tokens(n)` gives the length of the newest `n` turns. The result is below `upper_bound`, a
    number of turns that is known not to fit.
    """
    # `count_tokens` is slow, so make the first guesses by interpolation, as if all turns were
    # equally long. Then fall back to bisection.
    fitting, fitting_length = 0, 0.0
    for num_guesses in count():
        if upper_bound - fitting <= 1:
            break
        share = (max_tokens - fitting_length) / (count_tokens(upper_bound) - fitting_length)
        if num_guesses >= _INTERPOLATIONS or count_tokens(upper_bound) == math.inf:
            share = 0.5
        guess = max(fitting + int((upper_bound - fitting) * share), fitting + 1)
        if count_tokens(guess) <= max_tokens:
            fitting, fitting_length = guess, count_tokens(guess)
        else:
            upper_bound = guess
    return fitting


def _turns_to_exceed(messages: list[Message], num_characters: int) -> int:
    """Count turns from the end of a chat until their text exceeds `num_characters` characters.

    If the whole chat is shorter than that, return its total number of turns.
    """
    turns = 0
    for message in reversed(messages):
        num_characters -= len(str(message.get("content"))) + _CHARACTERS_PER_MESSAGE
        turns += role_of(message) == "user"
        if num_characters < 0 and turns:
            break
    return turns
