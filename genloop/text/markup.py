"""Splits a model's streamed output into response text, reasoning and tool calls.

The detokenizer has already replaced each marker token, such as `<think>`, with a reserved
character.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from genloop.results import ToolCall
from genloop.text.markers import MarkerCodes
from genloop.text.tool_calls.calls import CallParser
from genloop.text.tool_calls.dialects import ReasoningSyntax
from genloop.text.tool_calls.scanner import UnterminatedStringError

# Why no more text will come: the model chose to stop, or a limit or the caller cut it short.
EndReason = Literal["stop", "cut"] | None

_ParserState = Literal["answer", "reasoning", "header", "call", "labelled"]


@dataclass
class OutputDelta:
    """The response text, reasoning and tool calls that one chunk of streamed output adds."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


def find_first_marker(
    text: str, markers: Collection[str], is_final: bool
) -> tuple[int, str | None]:
    """Find the earliest occurrence in `text` of any of the strings in `markers`.

    Return (position, marker), or (len(text), None) if there is no match. If `is_final` is false,
    more text may follow. An unfinished marker at the end of `text`, such as `<thi`, then gives
    (position, None).
    """
    whole = [(at, -len(marker), marker) for marker in markers if (at := text.find(marker)) >= 0]
    at, _, marker = min(whole, default=(len(text), 0, None))
    if not is_final:
        longest = max(map(len, markers), default=0)
        for start in range(max(len(text) - longest, 0), min(at + 1, len(text))):
            if any(m.startswith(text[start:]) and m != text[start:] for m in markers):
                return start, None
    return at, marker


@dataclass
class _CallBlock:
    """The parser's state for tool calls whose closing delimiter has not arrived yet."""

    opener: str  # The opening delimiter or, without one, the text that began the first call.
    is_tentative: bool  # Inside reasoning, where the model may only be considering a call.
    search_from: int = 0  # No closing delimiter begins before this position in the buffer.


class MarkupParser:
    """A streaming parser that splits output into response text, reasoning and tool calls.

    The result never depends on how the output is divided into chunks. An invalid tool call is
    emitted as response text.

    Some openings are ambiguous. For example, Llama-3 starts a call with `{"name"`, which could also
    occur in an answer. Such an opening counts only at a "boundary": the start of the output, or
    just after reasoning or a tool call.
    """

    def __init__(
        self,
        reasoning: ReasoningSyntax,
        call_parser: CallParser,
        markers: MarkerCodes,
        is_constrained: bool,
    ) -> None:
        """Create a parser that splits one completion into text, reasoning and tool calls.

        `markers` lets the parser recognise tokens such as `<think>` in the detokenizer's output.

        Set `is_constrained` if the output follows a grammar, such as a JSON schema. A `<tool_call>`
        in the middle of the response is then treated as text, since it may be part of a JSON
        string.
        """
        self._calls = call_parser
        self._markers = markers
        opener, call_openers = markers.mark(reasoning.opener), call_parser.dialects_by_opener
        self._openers = {opener, opener + reasoning.label}
        self._closer = markers.mark(reasoning.closer)
        self._header_start, self._header_end = map(markers.mark, reasoning.header or ("", ""))
        self._next_message = markers.mark(reasoning.next_message)

        is_token = markers.has_marker_token(opener)
        is_anywhere = reasoning.can_open_anywhere and (is_token or not is_constrained)
        self._answer_markers = {self._header_start, self._next_message} - {""}
        if is_anywhere or markers.has_control_token(opener):
            self._answer_markers |= self._openers
        if markers.has_marker_token(self._closer) or reasoning.header:
            self._answer_markers.add(self._closer)  # A stray one is dropped.
        # Under a grammar, a call's opener within the response text could be part of a JSON string.
        if not is_constrained:
            self._answer_markers.update(call_openers)
        self._boundary_markers = {
            *self._answer_markers,
            *self._openers,
            *call_openers,
            *call_parser.dialects_by_prefix,
        }
        # A model may leave out the opener, and begin a thought with its label alone.
        self._bare_label = f"{reasoning.label}\n" if reasoning.label else None
        if self._bare_label:
            self._boundary_markers.add(self._bare_label)
        self._reasoning_markers = {
            self._closer,
            *call_openers,
            *(self._openers & self._answer_markers),
        }
        # Where output is a series of messages with headers, a call ends as any message does.
        self._call_end_markers = (
            {self._closer} if reasoning.header else {*call_parser.closers, *call_openers}
        )
        # Text without any of these characters needs no search.
        first_chars = {m[0] for m in self._answer_markers | self._reasoning_markers}
        self._marker_first_chars = first_chars | set(markers.ids)

        self.state: _ParserState = "answer"
        self.is_done = False  # Only one tool call is allowed, and it has been parsed.
        self._block = _CallBlock("", False)
        self._buffer = ""  # Text that may yet prove to be a marker or a call.
        self._pending_space = ""  # White space that is dropped if a marker follows it.
        self._is_boundary = True
        self._strips_space = False  # Leading white space belongs to the marker before it.
        # How many `<think>` tags were emitted as response text. Each one's `</think>` is text too.
        self._num_shown_openers = 0
        self.expects_reasoning = False  # The prompt asks for reasoning, and none has begun.

    def feed_prompt_tail(self, text: str, is_mid_answer: bool) -> None:
        """Feed the parser the end of the prompt, before any of the model's output.

        For example, if `text` is `<think>`, the output that follows is parsed as reasoning. Set
        `is_mid_answer` if the model will continue a partly written response.
        """
        self.feed(text)
        self._pending_space, self.is_done = "", False
        if self.state == "answer":
            self._strips_space, self._is_boundary = False, not is_mid_answer
            if not (self._markers.has_marker_token(self._buffer) or self._buffer in self._openers):
                self._buffer = ""

    @property
    def is_reasoning(self) -> bool:
        """Whether the output so far has opened reasoning, as with `<think>`, and not closed it."""
        return self.state == "reasoning" or self._buffer in self._openers

    def feed(self, text: str, end_reason: EndReason = None) -> OutputDelta:
        """Parse the next chunk of output, and return the new text, reasoning and tool calls.

        `text` comes from `MarkingDetokenizer`, which writes a marker token, such as `<think>`, as
        one stand-in character. `end_reason` is None until the last chunk, and then "stop" if the
        model chose to stop, or "cut" if generation was cut short.
        """
        is_plain = not (self._buffer or end_reason) and self._marker_first_chars.isdisjoint(text)
        if is_plain and self.state == "answer" and not self._is_boundary:
            return OutputDelta(text)
        delta = OutputDelta()
        if is_plain and self.state == "reasoning":
            self._emit_reasoning(text, delta)
            return delta
        self._buffer += text
        while not self.is_done and self._read(delta, end_reason):
            pass
        if end_reason and self.state == "answer":
            delta.text += self._pending_space
            self._pending_space = ""
        return delta

    def _read(self, delta: OutputDelta, end_reason: EndReason) -> bool:
        """Parse buffered model output into `delta`, up to the next delimiter, such as `</think>`.

        Return whether to call this again. `end_reason` is None while more output may arrive.
        """
        if self.state == "answer":
            return self._read_answer(delta, end_reason)
        if self.state == "reasoning":
            return self._read_reasoning(delta, end_reason)
        if self.state == "labelled":
            return self._read_after_label(delta, end_reason)
        if self.state == "call":
            return self._read_call(delta, end_reason)
        return self._read_header(end_reason)

    def _read_answer(self, delta: OutputDelta, end_reason: EndReason) -> bool:
        if self._is_boundary:
            body = self._buffer.lstrip()
            if not self._strips_space:
                self._pending_space += self._buffer[: len(self._buffer) - len(body)]
            self._buffer = body
            at, marker = find_first_marker(body, self._boundary_markers, bool(end_reason))
            if at > 0:
                self._begin_text(delta)
                return True
        else:
            at, marker = find_first_marker(self._buffer, self._answer_markers, bool(end_reason))
            self._emit_text(self._buffer[:at], delta)
            self._buffer = self._buffer[at:]
        if marker is not None:
            self._handle_marker(marker, delta)
        return marker is not None

    def _read_reasoning(self, delta: OutputDelta, end_reason: EndReason) -> bool:
        at, marker = find_first_marker(self._buffer, self._reasoning_markers, bool(end_reason))
        self._emit_reasoning(self._buffer[:at], delta)
        self._buffer = self._buffer[at + len(marker or "") :]
        if marker == self._closer:
            self._enter("answer")
        elif marker in self._calls.dialects_by_opener:
            is_tentative = not self._markers.has_control_token(marker)
            self.state, self._block = "call", _CallBlock(marker, is_tentative)
            if not is_tentative:
                self._pending_space = ""
        return marker is not None

    def _read_after_label(self, delta: OutputDelta, end_reason: EndReason) -> bool:
        """Decide whether output that began with the line "thought" is reasoning or response text.

        Gemma-4 opens its reasoning with a tag and then that line, but sometimes forgets the tag.
        The output counts as reasoning if the prompt asked for reasoning, or if the tag that closes
        reasoning arrives later. Return False if more output is needed to decide.
        """
        if self.expects_reasoning or self._closer in self._buffer:
            self._enter("reasoning")
        elif end_reason:
            self.state = "answer"
            self._begin_text(delta)
            delta.text += self._bare_label or ""
        return self.state != "labelled"

    def _read_header(self, end_reason: EndReason) -> bool:
        _, end, rest = self._buffer.partition(self._header_end)
        if end:
            self._buffer = rest
        if end or end_reason == "stop":  # A header that never ends was text.
            self._enter("answer")
            return True
        return False

    def _read_call(self, delta: OutputDelta, end_reason: EndReason) -> bool:
        block = self._block
        if block.is_tentative:
            return self._read_tentative_call(delta, end_reason)
        while True:
            unsearched = self._buffer[block.search_from :]
            at, end = find_first_marker(unsearched, self._call_end_markers, bool(end_reason))
            block.search_from += at
            if end is None and not end_reason:
                return False
            body, after = self._buffer[: block.search_from], self._buffer[block.search_from :]
            is_cut = end is None and end_reason == "cut"
            try:
                calls, rest = self._calls.parse(block.opener, body, end or "", is_cut)
            except ValueError as cause:
                is_open = isinstance(cause, UnterminatedStringError)
                if is_open and end and not self._markers.has_control_token(end):
                    block.search_from += len(end)  # The marker is part of an argument.
                    continue
                self._emit_invalid_call(delta)
                return True
            self._buffer = rest + (after.removeprefix(end) if end in self._calls.closers else after)
            self._emit_calls(calls, delta)
            return True

    def _read_tentative_call(self, delta: OutputDelta, end_reason: EndReason) -> bool:
        """Decide whether a `<tool_call>` inside reasoning is a real call or only a draft.

        If `</think>` follows, the model was drafting, and the call's text stays in the reasoning.
        If the model stops without writing `</think>`, a valid call is real. Return False if more
        output is needed to decide.
        """
        block = self._block
        if self._closer not in self._buffer:
            if not end_reason:
                return False
            at, end = find_first_marker(self._buffer, self._call_end_markers, True)
            if end_reason == "stop" and self._is_call(self._buffer[:at], end):
                block.is_tentative, self._pending_space = False, ""
                return True
        self.state = "reasoning"
        self._emit_reasoning(self._markers.unmark(block.opener), delta)
        return True

    def _is_call(self, body: str, end: str | None) -> bool:
        try:
            return bool(self._calls.parse(self._block.opener, body, end or "", False))
        except ValueError:
            return False

    def _handle_marker(self, marker: str, delta: OutputDelta) -> None:
        """Consume the delimiter `marker` at the start of the buffered output, and act on it.

        For example, `<think>` switches the parser to reasoning. A delimiter that turns out to be
        ordinary text is appended to `delta.text`.
        """
        # An opening such as `{"name"` is part of the call itself, so it stays in the buffer.
        if marker in self._calls.dialects_by_prefix:
            self.state, self._block = "call", _CallBlock(marker, False)
            return
        self._buffer = self._buffer[len(marker) :]
        if marker in self._calls.dialects_by_opener:
            self.state, self._block = "call", _CallBlock(marker, False)
        elif marker in self._openers:
            self._enter("reasoning")
        elif marker == self._bare_label:
            self.state = "labelled"
        elif marker == self._header_start:
            self._enter("header")
        elif marker == self._closer and self._num_shown_openers:
            self._num_shown_openers -= 1
            self._emit_text(marker, delta)
        else:
            self._is_boundary = True

    def _enter(self, state: _ParserState) -> None:
        self.state, self._pending_space = state, ""
        self._strips_space = self._is_boundary = True
        self.expects_reasoning = False

    def _emit_calls(self, calls: list[ToolCall], delta: OutputDelta) -> None:
        self.is_done = self._calls.tools.is_single_call
        delta.tool_calls += calls[:1] if self.is_done else calls
        self._enter("answer")

    def _emit_invalid_call(self, delta: OutputDelta) -> None:
        """Append an unparsable tool call to `delta.text` as plain text, including its tags."""
        start = self._block.opener
        if start in self._calls.dialects_by_opener:
            at, end = find_first_marker(self._buffer, self._call_end_markers, True)
            at += len(end) if end in self._calls.closers else 0
            text = start + self._buffer[:at]
        else:
            at, text = 1, self._buffer[:1]
        self._buffer, self.state = self._buffer[at:], "answer"
        self._begin_text(delta)
        delta.text += self._markers.unmark(text)

    def _begin_text(self, delta: OutputDelta) -> None:
        delta.text += self._pending_space
        self._pending_space, self._strips_space, self._is_boundary = "", False, False

    def _emit_text(self, text: str, delta: OutputDelta) -> None:
        self._num_shown_openers += text.count(min(self._openers))
        delta.text += self._markers.to_visible_text(text)

    def _emit_reasoning(self, text: str, delta: OutputDelta) -> None:
        """Append text to `delta.reasoning`.

        The complete reasoning must not start or end with white space. Trailing white space is
        therefore held back until more reasoning follows.
        """
        text = self._markers.to_visible_text(text)
        text = self._pending_space + (text.lstrip() if self._strips_space else text)
        self._strips_space &= not text
        body = text.rstrip()
        delta.reasoning += body
        self._pending_space = text[len(body) :]
