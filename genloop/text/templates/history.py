"""Choosing the least change to a history with which a template prints it properly.

Properly means three things, in order of importance: all of the history is printed, the prompt ends
where the model is to speak, and each answer is in the order in which a model writes one.

The choice is made on an outline: a short history of the same shape, in which each text is a word of
its own. Where those words are in the rendered outline shows what the template does with each part.
"""

from collections.abc import Callable, Iterator
from functools import cache, cached_property, lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

from genloop.text.templates import repairs
from genloop.text.templates.outlines import (
    ANSWER,
    CALL,
    QUESTION,
    RESULT,
    Outline,
    Shape,
    shapes_of,
)
from genloop.text.templates.probes import PROBE_TOOL, CallFormat
from genloop.text.templates.splicing import Render, Splicer
from genloop.text.templates.template import ChatTemplate, Message
from genloop.text.tool_calls.dialects import Reasoning
from genloop_models.errors import ArgumentError

Repair = Callable[[list[Message]], list[Message]]


class _Fit(NamedTuple):
    """A way to give a history to a template."""

    repairs: tuple[Repair, ...] = ()
    splicer: Splicer | None = None


class _Faults(NamedTuple):
    """What is wrong with a rendered outline. As tuples, the lesser of two is the better."""

    is_refused: bool
    drops: bool
    is_closed: bool
    is_out_of_order: bool


class HistoryFitter:
    """Reasoning is left to the template: most drop that of earlier turns on purpose."""

    def __init__(self, template: ChatTemplate, call_format: CallFormat, style: Reasoning) -> None:
        self._template = template
        self._format = call_format
        self._splicer = Splicer.of(call_format, style)
        calls_as_text = partial(repairs.calls_as_text, dialect=call_format.dialect)
        # In the order in which they are applied, each with a rank: the highest is the last resort.
        self._ranked: list[tuple[Repair, int]] = [
            (repairs.result_for_each_call, 3),
            (repairs.one_call_at_a_time, 0),
            (repairs.text_before_calls, 1),
            (calls_as_text, 7),
            (repairs.stray_results_from_user, 2),
            (repairs.results_from_user, 8),
            (repairs.later_system_from_user, 4),
            (repairs.system_in_first_turn, 6),
            (repairs.alternating, 5),
        ]
        knows_tools = call_format.declares_tools or call_format.prints_calls
        self._always: list[Repair] = []
        if not knows_tools:
            self._always = [calls_as_text, repairs.results_from_user]
        self._choose = lru_cache(maxsize=256)(self._search)
        self._open_ends = cache(self._find_open_ends)

    def render(
        self,
        messages: list[Message],
        tools: list[Message],
        render: Callable[[list[Message], list[Message]], str],
        prompts: bool,
    ) -> str:
        """Call `render` with repaired messages and tools. `prompts` says that an answer follows."""
        uses_tools = bool(tools) or has_tool_use(messages)
        if tools and not self._format.declares_tools:
            messages = repairs.tools_in_system_prompt(messages, tools, self._format.dialect)
            tools = []
        for repair in self._always:
            messages = repair(messages)
        if has_adjacent_answers(messages) and self._opens_one_of_two_answers:
            messages = repairs.joined_answers(messages)
        fit, drops = self._choose(shapes_of(messages), bool(tools), uses_tools, prompts)
        if drops:
            raise ArgumentError(
                "The chat template leaves out some of these messages, however they are put, so the "
                "model would answer without them. Put them in one message, or send a raw prompt."
            )
        repaired = _repaired(messages, fit.repairs)
        return self._print(repaired, fit.splicer, lambda adapted: render(adapted, tools))

    def _search(
        self, shapes: tuple[Shape, ...], has_tools: bool, uses_tools: bool, prompts: bool
    ) -> tuple[_Fit, bool]:
        """The best way, and whether the template drops something even so."""
        outline, tools = Outline(shapes), [PROBE_TOOL] if has_tools else []
        found: list[tuple[_Faults, _Fit]] = []
        for fit, messages in self._candidates(outline.messages):
            text = self._probe(messages, has_tools, prompts, fit.splicer)
            faults = _Faults(
                is_refused=not text,
                drops=not (outline.is_all_in(text) and all(_name(t) in text for t in tools)),
                is_closed=prompts and not text.rstrip().endswith(self._open_ends(has_tools)),
                is_out_of_order=not outline.is_in_order_in(text),
            )
            if not any(faults):
                return fit, False
            if not (text or found or uses_tools or self._takes_dialogue(messages)):
                return fit, False  # The turns of a plain chat are the caller's to correct.
            found.append((faults, fit))
        faults, fit = min(found, key=lambda pair: pair[0])
        return fit, faults.drops and not faults.is_refused

    def _candidates(self, outline: list[Message]) -> Iterator[tuple[_Fit, list[Message]]]:
        """Each way that gives other messages, with them.

        A repair is tried only when no set of those that rank below it will do.
        """
        # Other repairs can give `alternating` something to do.
        useful = [
            (repair, rank)
            for repair, rank in self._ranked
            if repair is repairs.alternating or repair(outline) != outline
        ]
        ranks, tried = sorted(rank for _, rank in useful), []
        for bits in range(1 << len(useful)):
            chosen = tuple(repair for repair, rank in useful if bits >> ranks.index(rank) & 1)
            if (messages := _repaired(outline, chosen)) not in tried:
                tried.append(messages)
                yield _Fit(chosen), messages
                if self._splicer and any(map(repairs.has_text_and_calls, messages)):
                    yield _Fit(chosen, self._splicer), messages

    def _takes_dialogue(self, messages: list[Message]) -> bool:
        """Whether the template accepts these messages once the system's are taken out."""
        dialogue = [message for message in messages if message["role"] != "system"]
        return bool(self._template.try_render(dialogue))

    def _find_open_ends(self, has_tools: bool) -> tuple[str, ...]:
        """The ends of a prompt after which the model speaks.

        One is the generation prompt. The other follows a tool's result, where Gemma-4's template,
        for one, goes on with the model's turn and adds nothing.
        """
        asking = Outline([QUESTION]).messages
        prompt, bare = (self._probe(asking, has_tools, prompts) for prompts in (True, False))
        differences = (i for i, (a, b) in enumerate(zip(prompt, bare, strict=False)) if a != b)
        ends = [prompt[next(differences, len(bare)) :].strip()]
        if not self._always:
            calling = Outline([QUESTION, CALL, RESULT]).messages
            _, result, end = self._probe(calling, has_tools).rpartition(calling[-1]["content"])
            ends += [end.strip()] if result and end.strip() else []
        return tuple(ends)

    @cached_property
    def _opens_one_of_two_answers(self) -> bool:
        """Whether the template closes an answer and prints the next one outside any turn.

        Gemma-4's did so until July 2026.
        """
        messages = Outline([QUESTION, ANSWER, ANSWER]).messages
        asked, first, second = (message["content"] for message in messages)
        text = self._probe(messages, has_tools=False, prompts=False)
        between, _, closing = text.partition(first)[2].partition(second)
        opening = text.partition(asked)[2].partition(first)[0]
        return bool(closing.strip()) and between == closing != opening and closing in opening

    def _probe(
        self,
        messages: list[Message],
        has_tools: bool,
        prompts: bool = True,
        splicer: Splicer | None = None,
    ) -> str:
        tools = [PROBE_TOOL] if has_tools else []
        render = partial(self._template.try_render, tools=tools, add_generation_prompt=prompts)
        return self._print(messages, splicer, render).lower()

    def _print(self, messages: list[Message], splicer: Splicer | None, render: Render) -> str:
        def adapted(given: list[Message]) -> str:
            return render([self._format.adapt(message) for message in given])

        return splicer.render(messages, adapted) if splicer else adapted(messages)


def has_tool_use(messages: list[Message]) -> bool:
    return any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def has_adjacent_answers(messages: list[Message]) -> bool:
    return any(a["role"] == b["role"] == "assistant" for a, b in pairwise(messages))


def _repaired(messages: list[Message], chosen: tuple[Repair, ...]) -> list[Message]:
    for repair in chosen:
        messages = repair(messages)
    return messages


def _name(tool: Message) -> str:
    return str(tool["function"]["name"])
