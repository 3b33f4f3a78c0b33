"""Reading generated tokens as they come: whole characters, reasoning, tool calls, stop strings."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from genloop.results import ToolCall
from genloop.text.dialects import Dialect
from genloop.text.tokenizer import Tokenizer


@dataclass
class Piece:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


def first_marker(text: str, markers: Sequence[str], final: bool) -> tuple[int, str | None]:
    """Where the first marker begins. With no marker: where what may yet become one begins."""
    whole = [(at, -len(marker), marker) for marker in markers if (at := text.find(marker)) >= 0]
    at, _, marker = min(whole, default=(len(text), 0, None))
    if not final:
        for start in range(
            max(len(text) - max(map(len, markers), default=0), 0), min(at + 1, len(text))
        ):
            if any(m.startswith(text[start:]) and m != text[start:] for m in markers):
                return start, None
    return at, marker


class StopStrings:
    """Ends at the first stop string to be completed, however the text is cut into pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.found = stops, "", False

    def feed(self, text: str, final: bool = False) -> str:
        if self.found or not self._stops:
            return "" if self.found else text
        text = self._held + text
        ends = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        self.found = bool(ends)
        safe = min(ends)[1] if ends else first_marker(text, self._stops, final)[0]
        self._held = text[safe:]
        return text[:safe]


class Markup:
    """Splits text into answer, reasoning and calls. What is not a valid call stays text."""

    def __init__(self, dialect: Dialect, in_reasoning: bool = False, calls: bool = True) -> None:
        """Without `calls`, markers are text once the answer has begun."""
        self._dialect, self._calls = dialect, calls
        self._reasons_anywhere = dialect.reasons_anywhere and calls
        self._state: Literal["answer", "reasoning", "call"] = (
            "reasoning" if in_reasoning else "answer"
        )
        self._held = self._space = ""
        self._trims, self._has_answered = in_reasoning, False

    def feed(self, text: str, final: bool = False) -> Piece:
        if (
            self._has_answered
            and self._state == "answer"
            and not (self._held or self._space or self._trims or "<" in text)
        ):
            return Piece(text)  # Every marker begins with "<", so most tokens need no search.
        piece = Piece()
        self._held += text
        while self._advance(piece, final):
            pass
        if final:
            piece.text += self._space if self._state == "answer" else ""
            piece.text += self._dialect.call_open + self._held if self._state == "call" else ""
            self._state, self._held, self._space = "answer", "", ""
        return piece

    def _advance(self, piece: Piece, final: bool) -> bool:
        """Consume up to the next marker, and say whether there was one."""
        dialect = self._dialect
        if self._state == "call":
            body, closed, rest = self._held.partition(dialect.call_close)
            if closed:
                call = dialect.call(body)
                piece.tool_calls += [call] if call else []
                piece.text += "" if call else dialect.call_open + body + closed
                self._state, self._held, self._trims = "answer", rest, call is not None
            return bool(closed)
        opens = dialect.reasoning_open if self._reasons_anywhere or not self._has_answered else ()
        markers = [dialect.reasoning_close] if self._state == "reasoning" else [*opens]
        markers += [dialect.call_open] if self._calls and self._state == "answer" else []
        at, marker = first_marker(self._held, markers, final)
        if marker in opens and not self._reasons_anywhere and self._held[:at].strip():
            self._has_answered = True
            return True
        self._emit(self._held[:at], piece)
        self._held = self._held[at + len(marker or "") :]
        if marker == dialect.call_open:
            self._state, piece.text = "call", piece.text + self._space
            self._space, self._has_answered = "", True
        elif marker:
            self._state = "reasoning" if marker in opens else "answer"
            self._space, self._trims = "", True
        return marker is not None

    def _emit(self, text: str, piece: Piece) -> None:
        """Space around reasoning belongs to its markers, so space is held until that is known."""
        text = self._space + (text.lstrip() if self._trims else text)
        self._trims &= not text
        if self._state == "reasoning":
            body = text.rstrip()
            piece.reasoning += body
        else:
            self._has_answered |= bool(text.strip())
            body = text if self._has_answered else ""
            piece.text += body
        self._space = text[len(body) :]


class Reader:
    def __init__(
        self,
        tokenizer: Tokenizer,
        markup: Markup | None,
        markers: Sequence[str],
        stops: Sequence[str],
    ) -> None:
        """Control tokens give no text, unless they are markers or stop strings."""
        self._tokenizer, self._markup, self._stops = tokenizer, markup, StopStrings(stops)
        self._hidden = {
            id_
            for id_, spelling in tokenizer.special.items()
            if not (markup and spelling in markers) and spelling not in stops
        }
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._strips_space = markup is not None and tokenizer.strips_first_space

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def read(self, token_id: int | None, final: bool) -> Piece:
        is_shown = token_id is not None and token_id not in self._hidden
        data = self._tokenizer.token_bytes(token_id or 0) if is_shown else b""
        if data and self._strips_space:
            data, self._strips_space = data.removeprefix(b" "), False
        text = self._characters.decode(data, final)
        piece = self._markup.feed(text, final) if self._markup else Piece(text)
        piece.text = self._stops.feed(piece.text, final)
        return piece
