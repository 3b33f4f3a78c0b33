"""Finds the smallest change to a chat history that makes a template print it properly.

The candidate changes are the "repairs" in repairs.py, such as merging the system message into a
user message. Repairs are tried on a "probe": a short, made-up history with the real history's
structure. Each text in the probe is a unique word, so lost or moved text is easy to detect.

A repaired history should meet three goals, most important first:

1. The template prints every message.
2. The prompt ends where the model should start generating.
3. Each assistant message is printed in the order reasoning, text, tool calls.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, lru_cache, partial
from itertools import count, pairwise
from typing import NamedTuple

from genloop.text.messages import (
    REASONING_KEYS,
    Message,
    group_with_tool_results,
    link_tool_results,
)
from genloop.text.templates import repairs
from genloop.text.templates.probes import PROBE_TOOL, CallFormat
from genloop.text.templates.repairs import PreambleInserter, Render
from genloop.text.templates.template import ChatTemplate
from genloop.text.tool_calls.dialects import ReasoningSyntax
from genloop_models.errors import ArgumentError

Repair = Callable[[list[Message]], list[Message]]


class _MessageShape(NamedTuple):
    """An outline of a chat message: its role, and whether it has text, reasoning or tool calls."""

    role: str
    has_content: bool = True
    has_reasoning: bool = False
    num_calls: int = 0

    @classmethod
    def from_message(cls, message: Message) -> "_MessageShape":
        role, calls = message["role"], len(message.get("tool_calls", ()))
        has_content = bool(message["content"]) or role == "tool"  # Even an empty result must show.
        return cls(role, has_content, "reasoning" in message, calls)


_QUESTION, _ANSWER, _RESULT = (_MessageShape(role) for role in ("user", "assistant", "tool"))
_CALL = _MessageShape("assistant", has_content=False, num_calls=1)

_Exchange = tuple[_MessageShape, ...]  # A message, and the tool results after it.


def _history_shapes(messages: list[Message]) -> tuple[_MessageShape, ...]:
    """Outline a chat: each message's role, and whether it has text, reasoning or tool calls.

    Repetition is left out. For example, fifty plain question-and-answer turns have the same outline
    as two such turns. The last turn is always kept.
    """
    turns: list[list[_Exchange]] = [[]]
    for message, results in group_with_tool_results(messages):
        if message["role"] == "user":
            turns.append([])
        turns[-1].append(tuple(map(_MessageShape.from_message, (message, *results))))
    opening, *rest = map(_without_repeated_calls, turns)
    kept = [opening, *dict.fromkeys(rest[:-1]), *rest[-1:]]
    return tuple(shape for turn in kept for exchange in turn for shape in exchange)


def _without_repeated_calls(turn: list[_Exchange]) -> tuple[_Exchange, ...]:
    """Drop repeated rounds of tool calls from the outline of one chat turn.

    A round is an assistant message with tool calls, followed by their results. Of rounds with the
    same outline, only the first is kept. The turn's last item also always stays, so the rounds `[A,
    A, A, B, B]` become `(A, B, B)`.
    """
    kept: list[_Exchange] = []
    # The last exchange always stays, since the prompt's end may depend on it.
    for exchange in turn[:-1]:
        if not (exchange[0].num_calls and exchange in kept):
            kept.append(exchange)
    return (*kept, *turn[-1:])


class _ProbeHistory:
    """A made-up chat history for testing what a template prints.

    The history has one message per `_MessageShape` (a role and its fields). Each text is a unique
    word, such as "w3w", which is easy to find in the rendered prompt.
    """

    def __init__(self, shapes: Iterable[_MessageShape]) -> None:
        self._numbers = count()
        self._required: list[str] = []  # The words that must be printed: all but the reasoning.
        self._words_by_message: list[list[str]] = []  # The reasoning, text and first call of each.
        self.messages = link_tool_results([self._message(shape) for shape in shapes])

    def is_fully_printed(self, prompt: str) -> bool:
        return all(word in prompt for word in self._required)

    def is_printed_in_order(self, prompt: str) -> bool:
        """Return whether `prompt` has each message's reasoning, text and tool calls in that order.

        `prompt` is the template's output for this made-up history. Missing parts are ignored.
        """
        places = ([prompt.index(w) for w in ws if w in prompt] for ws in self._words_by_message)
        return all(found == sorted(found) for found in places)

    def _message(self, shape: _MessageShape) -> Message:
        message: Message = {"role": shape.role, "content": ""}
        written = []
        if shape.has_reasoning:
            written.append(self._new_word(is_required=False))
            message |= dict.fromkeys(REASONING_KEYS, written[-1])
        if shape.has_content:
            written.append(self._new_word())
            message["content"] = written[-1]
        if shape.num_calls:
            values = [self._new_word() for _ in range(shape.num_calls)]
            functions = [{"name": self._new_word(), "arguments": {"a": value}} for value in values]
            message["tool_calls"] = [{"type": "function", "function": f} for f in functions]
            written.append(values[0])
        self._words_by_message.append(written)
        return message

    def _new_word(self, is_required: bool = True) -> str:
        word = f"w{next(self._numbers)}w"
        if is_required:
            self._required.append(word)
        return word


class _RepairSet(NamedTuple):
    """Repairs (edits to a chat history) that make a chat template print the history properly.

    For example, one repair merges the system message into the first user message.
    """

    repairs: tuple[Repair, ...] = ()
    inserter: PreambleInserter | None = None


class _Defects(NamedTuple):
    """The ways in which a template misprinted a test conversation.

    The fields run from most to least serious. Tuples compare in field order, so smaller is better.
    """

    is_refused: bool
    drops_text: bool  # A tool that is not printed counts too.
    lacks_generation_prompt: bool
    is_out_of_order: bool


class HistoryRepairer:
    """Renders chat histories through a template that may reject or drop some messages.

    Each history gets the mildest repairs (rewrites) that make the template print every message.
    Reasoning need not be printed, since most templates drop earlier turns' reasoning on purpose.
    """

    def __init__(
        self, template: ChatTemplate, call_format: CallFormat, reasoning: ReasoningSyntax
    ) -> None:
        self._template = template
        self._format = call_format
        self._inserter = PreambleInserter.for_format(call_format, reasoning)
        calls_as_text = partial(repairs.write_calls_as_text, dialect=call_format.dialect)
        # In the order in which they are applied, each with a rank: the highest is the last resort.
        self._ranked_repairs: list[tuple[Repair, int]] = [
            (repairs.add_missing_results, 3),
            (repairs.split_parallel_calls, 0),
            (repairs.split_text_from_calls, 1),
            (calls_as_text, 7),
            (repairs.orphan_results_to_user_role, 2),
            (repairs.results_to_user_role, 8),
            (repairs.later_system_to_user_role, 4),
            (repairs.merge_system_into_user, 6),
            (repairs.alternate_roles, 5),
        ]
        knows_tools = call_format.declares_tools or call_format.prints_calls
        self._always_applied: list[Repair] = []
        if not knows_tools:
            self._always_applied = [calls_as_text, repairs.results_to_user_role]
        self._cached_repairs = lru_cache(maxsize=256)(self._find_repairs)
        self._generation_suffixes = cache(self._find_generation_suffixes)

    def render(
        self,
        messages: list[Message],
        tools: list[Message],
        render: Callable[[list[Message], list[Message]], str],
        add_generation_prompt: bool,
    ) -> str:
        """Render a conversation, first rewriting any messages that the template would mishandle.

        For example, an unsupported system message is merged into the first user message. The
        callback `render` then applies the chat template to the rewritten messages and tools.
        """
        uses_tools = bool(tools) or has_tool_use(messages)
        if tools and not self._format.declares_tools:
            messages = repairs.add_tools_to_system(messages, tools, self._format.dialect)
            tools = []
        for repair in self._always_applied:
            messages = repair(messages)
        if has_adjacent_assistant_turns(messages) and self._omits_second_assistant_header:
            messages = repairs.merge_assistant_messages(messages)
        # Histories with the same structure need the same repairs, so the shapes are the cache key.
        shapes = _history_shapes(messages)
        choice, drops = self._cached_repairs(shapes, bool(tools), uses_tools, add_generation_prompt)
        if drops:
            raise ArgumentError(
                "The chat template leaves out some of these messages, however they are put, so the "
                "model would answer without them. Put them in one message, or send a raw prompt."
            )
        repaired = _apply_repairs(messages, choice.repairs)
        return self._adapt_and_render(repaired, choice.inserter, lambda m: render(m, tools))

    def _find_repairs(
        self,
        shapes: tuple[_MessageShape, ...],
        passes_tools: bool,
        uses_tools: bool,
        add_generation_prompt: bool,
    ) -> tuple[_RepairSet, bool]:
        """Find the mildest repairs (edits to messages) that make the template print a whole chat.

        Repairs are tried on a made-up chat, built from `shapes`, the outline of the real messages.
        Return the best repairs, and a flag that is true if the template drops text even with them.

        `uses_tools` is true if the real chat has any tool definitions, calls or results.
        `passes_tools` is true only if the template will receive definitions in its `tools`
        variable.
        """
        probe, tools = _ProbeHistory(shapes), [PROBE_TOOL] if passes_tools else []
        found: list[tuple[_Defects, _RepairSet]] = []
        for choice, messages in self._repair_sets(probe.messages):
            text = self._render_probe(
                messages, passes_tools, add_generation_prompt, choice.inserter
            )
            prints_all = probe.is_fully_printed(text) and all(_tool_name(t) in text for t in tools)
            defects = _Defects(
                is_refused=not text,
                drops_text=not prints_all,
                lacks_generation_prompt=add_generation_prompt
                and not text.rstrip().endswith(self._generation_suffixes(passes_tools)),
                is_out_of_order=not probe.is_printed_in_order(text),
            )
            if not any(defects):
                return choice, False
            # If the template rejects a chat that has no tools, even without its system messages,
            # the caller's messages are at fault. Repair nothing, so that the caller sees the error.
            if not (text or found or uses_tools or self._accepts_without_system(messages)):
                return choice, False
            found.append((defects, choice))
        # Every choice has defects, so take the one whose defects are least serious.
        defects, choice = min(found, key=lambda pair: pair[0])
        return choice, defects.drops_text and not defects.is_refused

    def _repair_sets(
        self, probe_messages: list[Message]
    ) -> Iterator[tuple[_RepairSet, list[Message]]]:
        """Yield each combination of repairs (edits to messages) to try, mildest first.

        Each combination comes with the result of applying it to `probe_messages`. For repairs A, B
        and C, from mild to drastic, the order is: none, A, B, AB, C, AC, BC, ABC. A combination is
        skipped if an earlier one gave the same result.
        """
        # Skip repairs that change nothing. `alternate_roles` is always kept, since it may be needed
        # only after another repair has changed a message's role.
        useful = [
            (repair, rank)
            for repair, rank in self._ranked_repairs
            if repair is repairs.alternate_roles or repair(probe_messages) != probe_messages
        ]
        ranks, tried = sorted(rank for _, rank in useful), []
        for bits in range(1 << len(useful)):
            chosen = tuple(repair for repair, rank in useful if bits >> ranks.index(rank) & 1)
            if (messages := _apply_repairs(probe_messages, chosen)) not in tried:
                tried.append(messages)
                yield _RepairSet(chosen), messages
                if self._inserter and any(map(repairs.has_text_and_calls, messages)):
                    yield _RepairSet(chosen, self._inserter), messages

    def _accepts_without_system(self, messages: list[Message]) -> bool:
        dialogue = [message for message in messages if message["role"] != "system"]
        return bool(self._template.try_render(dialogue))

    def _find_generation_suffixes(self, passes_tools: bool) -> tuple[str, ...]:
        """Return the prompt endings that cue the model to speak, such as `<|im_start|>assistant`.

        The endings are found by rendering made-up chats, and are returned in lower case. Set
        `passes_tools` to include a tool definition in those chats.
        """
        asking = _ProbeHistory([_QUESTION]).messages
        prompt, bare = (self._render_probe(asking, passes_tools, adds) for adds in (True, False))
        differences = (i for i, (a, b) in enumerate(zip(prompt, bare, strict=False)) if a != b)
        ends = [prompt[next(differences, len(bare)) :].strip()]
        # After a tool result, templates such as Gemma-4's add no generation prompt, since the
        # model's turn is still open. So whatever they print there also counts.
        if not self._always_applied:
            calling = _ProbeHistory([_QUESTION, _CALL, _RESULT]).messages
            text = self._render_probe(calling, passes_tools)
            _, result, end = text.rpartition(calling[-1]["content"])
            ends += [end.strip()] if result and end.strip() else []
        return tuple(ends)

    @cached_property
    def _omits_second_assistant_header(self) -> bool:
        """Whether the template omits the role header between two adjacent assistant messages.

        Gemma-4's templates from before July 2026 have this fault.
        """
        messages = _ProbeHistory([_QUESTION, _ANSWER, _ANSWER]).messages
        asked, first, second = (message["content"] for message in messages)
        text = self._render_probe(messages, passes_tools=False, add_generation_prompt=False)
        between, _, closing = text.partition(first)[2].partition(second)
        opening = text.partition(asked)[2].partition(first)[0]
        return bool(closing.strip()) and between == closing != opening and closing in opening

    def _render_probe(
        self,
        messages: list[Message],
        passes_tools: bool,
        add_generation_prompt: bool = True,
        inserter: PreambleInserter | None = None,
    ) -> str:
        tools = [PROBE_TOOL] if passes_tools else []
        render = partial(
            self._template.try_render, tools=tools, add_generation_prompt=add_generation_prompt
        )
        return self._adapt_and_render(messages, inserter, render).lower()

    def _adapt_and_render(
        self, messages: list[Message], inserter: PreambleInserter | None, render: Render
    ) -> str:
        def adapted(given: list[Message]) -> str:
            return render([self._format.adapt(message) for message in given])

        return inserter.render(messages, adapted) if inserter else adapted(messages)


def has_tool_use(messages: list[Message]) -> bool:
    return any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def has_adjacent_assistant_turns(messages: list[Message]) -> bool:
    return any(a["role"] == b["role"] == "assistant" for a, b in pairwise(messages))


def _apply_repairs(messages: list[Message], chosen: tuple[Repair, ...]) -> list[Message]:
    for repair in chosen:
        messages = repair(messages)
    return messages


def _tool_name(tool: Message) -> str:
    return str(tool["function"]["name"])
