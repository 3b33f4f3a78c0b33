"""Choosing the least change to a history with which a template prints all of it.

The choice is made on an outline: a short history of the same shape, in which each text is a word of
its own. If the rendered outline lacks one of those words, the template has dropped that part.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import count
from typing import NamedTuple

from genloop.text import repairs
from genloop.text.messages import REASONING_KEYS, link_results
from genloop.text.probes import PROBE_TOOL, CallFormat
from genloop.text.template import ChatTemplate, Message
from genloop_models.errors import warn

Repair = Callable[[list[Message]], list[Message]]


class _Shape(NamedTuple):
    """What decides how a template treats a message."""

    role: str
    has_content: bool
    has_reasoning: bool
    calls: int


class HistoryFitter:
    """Reasoning is left to the template: most drop that of earlier turns on purpose."""

    def __init__(self, template: ChatTemplate, call_format: CallFormat) -> None:
        self._template = template
        self._format = call_format
        calls_as_text = partial(repairs.calls_as_text, dialect=call_format.dialect)
        # In the order in which they are applied, each with a rank: the highest is the last resort.
        self._ranked: list[tuple[Repair, int]] = [
            (repairs.one_call_at_a_time, 0),
            (repairs.text_before_calls, 1),
            (calls_as_text, 5),
            (repairs.results_from_user, 6),
            (repairs.later_system_from_user, 2),
            (repairs.system_in_first_turn, 4),
            (repairs.alternating, 3),
        ]
        knows_tools = call_format.declares_tools or call_format.prints_calls
        self._always: list[Repair] = []
        if not knows_tools:
            self._always = [calls_as_text, repairs.results_from_user]
        self._choose = lru_cache(maxsize=256)(self._search)

    def fit(
        self, messages: list[Message], tools: list[Message]
    ) -> tuple[list[Message], list[Message]]:
        """The messages and the tools to render."""
        uses_tools = bool(tools) or has_tool_use(messages)
        if tools and not self._format.declares_tools:
            messages = repairs.tools_in_system_prompt(messages, tools, self._format.dialect)
            tools = []
        for repair in self._always:
            messages = repair(messages)
        chosen = self._choose(_shapes(messages), bool(tools), uses_tools)
        if chosen is None:
            warn("The chat template leaves out some of these messages, however they are put.")
        return self._repaired(messages, chosen or ()), tools

    def _search(
        self, shapes: tuple[_Shape, ...], has_tools: bool, uses_tools: bool
    ) -> tuple[Repair, ...] | None:
        """The repairs to make. None if the template drops something with any of them."""
        outline, words = _outline(shapes)
        tools = [PROBE_TOOL] if has_tools else []
        words += [tool["function"]["name"] for tool in tools]
        tried, dropping = [], None
        for chosen in self._combinations():
            if (messages := self._repaired(outline, chosen)) in tried:
                continue
            tried.append(messages)
            text = self._template.try_render(messages, tools).lower()
            if all(word in text for word in words):
                return chosen
            if not (text or uses_tools):
                return ()  # A plain chat that the template refuses is the caller's to correct.
            dropping = dropping or text
        return None if dropping else ()

    def _combinations(self) -> Iterator[tuple[Repair, ...]]:
        """A repair is tried only when no set of those that rank below it will do."""
        for bits in range(1 << len(self._ranked)):
            yield tuple(repair for repair, rank in self._ranked if bits >> rank & 1)

    def _repaired(self, messages: list[Message], chosen: tuple[Repair, ...]) -> list[Message]:
        for repair in chosen:
            messages = repair(messages)
        return [self._format.adapt(message) for message in messages]


def has_tool_use(messages: list[Message]) -> bool:
    return any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def _shapes(messages: list[Message]) -> tuple[_Shape, ...]:
    """Of the first and last turns, and of one turn of each shape between them."""
    turns: list[list[_Shape]] = [[]]
    for message in messages:
        if message["role"] == "user":
            turns.append([])
        calls = len(message.get("tool_calls", ()))
        shape = _Shape(message["role"], bool(message["content"]), "reasoning" in message, calls)
        turns[-1].append(shape)
    opening, *rest = map(tuple, turns)
    kept = [opening, *dict.fromkeys(rest[:-1]), *rest[-1:]]
    return tuple(shape for turn in kept for shape in turn)


def _outline(shapes: tuple[_Shape, ...]) -> tuple[list[Message], list[str]]:
    """Messages of these shapes, and the words in them that a template must print."""
    numbers, words = count(), list[str]()

    def word() -> str:
        words.append(f"w{next(numbers)}w")
        return words[-1]

    messages = []
    for shape in shapes:
        message: Message = {"role": shape.role, "content": word() if shape.has_content else ""}
        if shape.has_reasoning:
            message |= dict.fromkeys(REASONING_KEYS, "A thought.")
        if shape.calls:
            functions = [{"name": word(), "arguments": {"a": word()}} for _ in range(shape.calls)]
            message["tool_calls"] = [{"type": "function", "function": f} for f in functions]
        messages.append(message)
    return link_results(messages), words
