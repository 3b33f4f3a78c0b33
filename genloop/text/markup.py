"""Splits a model's streamed output into response text, reasoning and tool calls.

In the input, each delimiter token has been replaced by a one-character code: see markers.py.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from genloop.results import ToolCall
from genloop.text.markers import Markers
from genloop.text.tool_calls.calls import CallParser
from genloop.text.tool_calls.dialects import Reasoning
from genloop.text.tool_calls.scanner import OpenStringError

# Why no more text will come: the model chose to stop, or a limit or the caller cut it short.
Ending = Literal["stop", "cut"] | None

_Section = Literal["answer", "reasoning", "header", "call", "labelled"]


@dataclass
class Piece:
    """The response text, reasoning and tool calls that one chunk of streamed output adds."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


def first_marker(text: str, markers: Collection[str], final: bool) -> tuple[int, str | None]:
    """Find the earliest occurrence in `text` of any of the strings in `markers`.

    Return (position, string), or (len(text), None) if there is no match.

    `final` says that no more text will follow. Until then, the text may end partway through one of
    the strings. Such a partial match is returned as (position, None).
    """
    whole = [(at, -len(marker), marker) for marker in markers if (at := text.find(marker)) >= 0]
    at, _, marker = min(whole, default=(len(text), 0, None))
    if not final:
        longest = max(map(len, markers), default=0)
        for start in range(max(len(text) - longest, 0), min(at + 1, len(text))):
            if any(m.startswith(text[start:]) and m != text[start:] for m in markers):
                return start, None
    return at, marker


@dataclass
class _CallBlock:
    """The parser's state for tool calls whose closing delimiter has not arrived yet."""

    start: str  # Its opener, or else the text that began it.
    is_tentative: bool  # It is inside reasoning, where the model may only be considering a call.
    searched: int = 0  # No marker that ends it begins before this position.


class MarkupParser:
    """A streaming parser that splits output into response text, reasoning and tool calls.

    The result never depends on how the output is divided into chunks. An invalid tool call is
    emitted as response text.

    Some delimiters could also be ordinary prose, so they are recognised only at a "boundary": the
    start of the output, or just after reasoning or a tool call.
    """

    def __init__(
        self, reasoning: Reasoning, calls: CallParser, markers: Markers, is_constrained: bool
    ) -> None:
        """Create a parser for one completion.

        If a grammar constrains the completion (`is_constrained`), a tool call is recognised only at
        the start, or right after reasoning or another call. Anywhere else, a call's opening
        delimiter could be part of a string in the constrained output.
        """
        self._calls = calls
        self._markers = markers
        opener = markers.mark(reasoning.opener)
        self._openers = {opener, opener + reasoning.label}
        self._closer = markers.mark(reasoning.closer)
        self._header_start, self._header_end = map(markers.mark, reasoning.header or ("", ""))
        self._next_message = markers.mark(reasoning.next_message)

        is_token = markers.has_token(opener)
        is_anywhere = reasoning.is_anywhere and (is_token or not is_constrained)
        self._in_answer = {self._header_start, self._next_message} - {""}
        if is_anywhere or markers.has_control_token(opener):
            self._in_answer |= self._openers
        if markers.has_token(self._closer) or reasoning.header:
            self._in_answer.add(self._closer)  # A stray one is dropped.
        if not is_constrained:
            self._in_answer.update(calls.opened_by)
        self._at_boundary = {*self._in_answer, *self._openers, *calls.opened_by, *calls.begun_by}
        # A model may leave out the opener, and begin a thought with its label alone.
        self._bare_label = f"{reasoning.label}\n" if reasoning.label else None
        if self._bare_label:
            self._at_boundary.add(self._bare_label)
        self._in_reasoning = {self._closer, *calls.opened_by, *(self._openers & self._in_answer)}
        # A call that is a message ends as any message does.
        self._in_call = {self._closer} if reasoning.header else {*calls.closers, *calls.opened_by}
        # Text without any of these needs no search.
        self._initials = {m[0] for m in self._in_answer | self._in_reasoning} | set(markers.ids)

        self.section: _Section = "answer"
        self.is_done = False  # The one call that was allowed has been read.
        self._block = _CallBlock("", False)
        self._held = ""  # Text that may yet prove to be a marker or a call.
        self._space = ""  # White space that is dropped if a marker follows it.
        self._is_boundary = True
        self._trims = False  # Leading white space belongs to the marker before it.
        self._shown_openers = 0  # Openers of reasoning shown as text. Their closers are shown too.
        self.awaits_thought = False  # The prompt asks for reasoning, and none has begun.

    def resume(self, text: str, is_mid_answer: bool) -> None:
        """Parse the end of the prompt, to continue any reasoning or tool call left open there.

        `is_mid_answer` says that the prompt ends partway through the assistant's message.
        """
        self.feed(text)
        self._space, self.is_done = "", False
        if self.section == "answer":
            self._trims, self._is_boundary = False, not is_mid_answer
            if not self._markers.has_token(self._held) and self._held not in self._openers:
                self._held = ""

    @property
    def is_reasoning(self) -> bool:
        """Whether the output so far ends inside reasoning, or at an opening tag like `<think>`."""
        return self.section == "reasoning" or self._held in self._openers

    def feed(self, text: str, ending: Ending = None) -> Piece:
        """Parse the next chunk of output.

        Return the newly parsed text, reasoning and tool calls. In `text`, each delimiter token is a
        one-character code. `ending` is None until the last chunk. It is then "stop" if the model
        chose to stop, or "cut" if generation was cut short.
        """
        is_plain = not (self._held or ending) and self._initials.isdisjoint(text)
        if is_plain and self.section == "answer" and not self._is_boundary:
            return Piece(text)
        piece = Piece()
        if is_plain and self.section == "reasoning":
            self._reason(text, piece)
            return piece
        self._held += text
        while not self.is_done and self._read(piece, ending):
            pass
        if ending and self.section == "answer":
            piece.text += self._space
            self._space = ""
        return piece

    def _read(self, piece: Piece, ending: Ending) -> bool:
        """Parse some of the buffered text into `piece`.

        Return True if the caller should call this method again. `ending` says why the output ended,
        and is None while more output may come.
        """
        if self.section == "answer":
            return self._read_answer(piece, ending)
        if self.section == "reasoning":
            return self._read_reasoning(piece, ending)
        if self.section == "labelled":
            return self._read_labelled(piece, ending)
        return (
            self._read_call(piece, ending) if self.section == "call" else self._read_header(ending)
        )

    def _read_answer(self, piece: Piece, ending: Ending) -> bool:
        if self._is_boundary:
            body = self._held.lstrip()
            if not self._trims:
                self._space += self._held[: len(self._held) - len(body)]
            self._held = body
            at, marker = first_marker(body, self._at_boundary, bool(ending))
            if at > 0:
                self._begin_text(piece)
                return True
        else:
            at, marker = first_marker(self._held, self._in_answer, bool(ending))
            self._show(self._held[:at], piece)
            self._held = self._held[at:]
        if marker is not None:
            self._follow(marker, piece)
        return marker is not None

    def _read_reasoning(self, piece: Piece, ending: Ending) -> bool:
        at, marker = first_marker(self._held, self._in_reasoning, bool(ending))
        self._reason(self._held[:at], piece)
        self._held = self._held[at + len(marker or "") :]
        if marker == self._closer:
            self._enter("answer")
        elif marker in self._calls.opened_by:
            self.section = "call"
            self._block = _CallBlock(
                marker, is_tentative=not self._markers.has_control_token(marker)
            )
            if not self._block.is_tentative:
                self._space = ""
        return marker is not None

    def _read_labelled(self, piece: Piece, ending: Ending) -> bool:
        """Decide whether a line that holds only a label, such as "thought", began reasoning.

        Gemma-4 opens reasoning with a delimiter and then that label, but sometimes omits the
        delimiter. The label alone begins reasoning if the prompt asked for reasoning, or if the
        closing delimiter comes later. Otherwise the label is response text. Return False if more
        output is needed to decide.
        """
        if self.awaits_thought or self._closer in self._held:
            self._enter("reasoning")
        elif ending:
            self.section = "answer"
            self._begin_text(piece)
            piece.text += self._bare_label or ""
        return self.section != "labelled"

    def _read_header(self, ending: Ending) -> bool:
        _, end, rest = self._held.partition(self._header_end)
        if end:
            self._held = rest
        if end or ending == "stop":  # A header that never ends was text.
            self._enter("answer")
            return True
        return False

    def _read_call(self, piece: Piece, ending: Ending) -> bool:
        block = self._block
        if block.is_tentative:
            return self._read_tentative_call(piece, ending)
        while True:
            at, end = first_marker(self._held[block.searched :], self._in_call, bool(ending))
            block.searched += at
            if end is None and not ending:
                return False
            body, after = self._held[: block.searched], self._held[block.searched :]
            is_cut = end is None and ending == "cut"
            try:
                calls, rest = self._calls.parse(block.start, body, end or "", is_cut)
            except ValueError as cause:
                is_open = isinstance(cause, OpenStringError)
                if is_open and end and not self._markers.has_control_token(end):
                    block.searched += len(end)  # The marker is part of an argument.
                    continue
                self._refuse_block(piece)
                return True
            self._held = rest + (after.removeprefix(end) if end in self._calls.closers else after)
            self._accept(calls, piece)
            return True

    def _read_tentative_call(self, piece: Piece, ending: Ending) -> bool:
        """Decide whether a tool call that began inside reasoning is a real call.

        The call is real only if the model stops without closing the reasoning. Otherwise the call's
        text is part of the reasoning. Return False if more output is needed to decide.
        """
        block = self._block
        if self._closer not in self._held:
            if not ending:
                return False
            at, end = first_marker(self._held, self._in_call, True)
            if ending == "stop" and self._is_call(self._held[:at], end):
                block.is_tentative, self._space = False, ""
                return True
        self.section = "reasoning"
        self._reason(self._markers.spell(block.start), piece)
        return True

    def _is_call(self, body: str, end: str | None) -> bool:
        try:
            return bool(self._calls.parse(self._block.start, body, end or "", False))
        except ValueError:
            return False

    def _follow(self, marker: str, piece: Piece) -> None:
        """Handle the delimiter `marker` at the start of the buffered text.

        Most delimiters switch the parser to another section, such as reasoning or a tool call.
        """
        if marker in self._calls.begun_by:
            self.section, self._block = "call", _CallBlock(marker, False)
            return
        self._held = self._held[len(marker) :]
        if marker in self._calls.opened_by:
            self.section, self._block = "call", _CallBlock(marker, False)
        elif marker in self._openers:
            self._enter("reasoning")
        elif marker == self._bare_label:
            self.section = "labelled"
        elif marker == self._header_start:
            self._enter("header")
        elif marker == self._closer and self._shown_openers:
            self._shown_openers -= 1
            self._show(marker, piece)
        else:
            self._is_boundary = True

    def _enter(self, section: _Section) -> None:
        self.section, self._space, self._trims, self._is_boundary = section, "", True, True
        self.awaits_thought = False

    def _accept(self, calls: list[ToolCall], piece: Piece) -> None:
        self.is_done = self._calls.tools.is_single
        piece.tool_calls += calls[:1] if self.is_done else calls
        self._enter("answer")

    def _refuse_block(self, piece: Piece) -> None:
        """Emit an invalid tool call as response text, up to the next delimiter that ends a call."""
        start = self._block.start
        if start in self._calls.opened_by:
            at, end = first_marker(self._held, self._in_call, True)
            at += len(end) if end in self._calls.closers else 0
            text = start + self._held[:at]
        else:
            at, text = 1, self._held[:1]
        self._held, self.section = self._held[at:], "answer"
        self._begin_text(piece)
        piece.text += self._markers.spell(text)

    def _begin_text(self, piece: Piece) -> None:
        piece.text += self._space
        self._space, self._trims, self._is_boundary = "", False, False

    def _show(self, text: str, piece: Piece) -> None:
        self._shown_openers += text.count(min(self._openers))
        piece.text += self._markers.visible(text)

    def _reason(self, text: str, piece: Piece) -> None:
        """Append text to `piece.reasoning`.

        The complete reasoning must not start or end with white space. Trailing white space is
        therefore held back until more reasoning follows.
        """
        text = self._markers.visible(text)
        text = self._space + (text.lstrip() if self._trims else text)
        self._trims &= not text
        body = text.rstrip()
        piece.reasoning += body
        self._space = text[len(body) :]
