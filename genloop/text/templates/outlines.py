"""Outlines: short made-up histories with which to see how a template treats a real one."""

from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

from genloop.text.messages import REASONING_KEYS, link_results, steps
from genloop.text.templates.template import Message


class Shape(NamedTuple):
    """What decides how a template treats a message."""

    role: str
    has_content: bool = True
    has_reasoning: bool = False
    calls: int = 0

    @classmethod
    def of(cls, message: Message) -> "Shape":
        role, calls = message["role"], len(message.get("tool_calls", ()))
        has_content = bool(message["content"]) or role == "tool"  # Even an empty result must show.
        return cls(role, has_content, "reasoning" in message, calls)


QUESTION, ANSWER, RESULT = Shape("user"), Shape("assistant"), Shape("tool")
CALL = Shape("assistant", has_content=False, calls=1)

_Step = tuple[Shape, ...]  # A message, and the results of tools that follow it.


def shapes_of(messages: list[Message]) -> tuple[Shape, ...]:
    """The messages' shapes, without the repeats that a long chat or an agent's long turn has."""
    turns: list[list[_Step]] = [[]]
    for message, results in steps(messages):
        if message["role"] == "user":
            turns.append([])
        turns[-1].append(tuple(map(Shape.of, (message, *results))))
    opening, *rest = map(_without_repeated_calls, turns)
    kept = [opening, *dict.fromkeys(rest[:-1]), *rest[-1:]]
    return tuple(shape for turn in kept for step in turn for shape in step)


def _without_repeated_calls(turn: list[_Step]) -> tuple[_Step, ...]:
    """The last step stays, since it decides how the prompt ends."""
    kept: list[_Step] = []
    for step in turn[:-1]:
        if not (step[0].calls and step in kept):
            kept.append(step)
    return (*kept, *turn[-1:])


class Outline:
    """Messages of some shapes, in which each text is a word that occurs nowhere else."""

    def __init__(self, shapes: Iterable[Shape]) -> None:
        self._numbers = count()
        self._required: list[str] = []  # All but the reasoning.
        self._answers: list[list[str]] = []  # For each: its reasoning, its text and its first call.
        self.messages = link_results([self._message(shape) for shape in shapes])

    def is_all_in(self, text: str) -> bool:
        return all(word in text for word in self._required)

    def is_in_order_in(self, text: str) -> bool:
        """Whether what is printed of each answer is in the order in which a model writes it."""
        places = ([text.index(w) for w in words if w in text] for words in self._answers)
        return all(found == sorted(found) for found in places)

    def _message(self, shape: Shape) -> Message:
        message: Message = {"role": shape.role, "content": ""}
        written = []
        if shape.has_reasoning:
            written.append(self._word(is_required=False))
            message |= dict.fromkeys(REASONING_KEYS, written[-1])
        if shape.has_content:
            written.append(self._word())
            message["content"] = written[-1]
        if shape.calls:
            values = [self._word() for _ in range(shape.calls)]
            functions = [{"name": self._word(), "arguments": {"a": value}} for value in values]
            message["tool_calls"] = [{"type": "function", "function": f} for f in functions]
            written.append(values[0])
        self._answers.append(written)
        return message

    def _word(self, is_required: bool = True) -> str:
        word = f"w{next(self._numbers)}w"
        if is_required:
            self._required.append(word)
        return word
