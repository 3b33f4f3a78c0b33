"""Turns a stream of generated tokens into text, reasoning and tool calls.

Only whole characters are emitted, and the text ends at the first stop string.
"""

import codecs
from collections.abc import Sequence

from genloop.text.markers import Markers
from genloop.text.markup import Ending, MarkupParser, Piece, first_marker
from genloop.text.tokenizer import Tokenizer


class StopStrings:
    """Cuts streamed text at the first stop string, even one that spans several chunks.

    If stop strings overlap, the one that ends first wins.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found: str | None = None

    def feed(self, text: str, final: bool = False) -> str:
        """Return the part of the streamed text that is now safe to emit.

        Text that may be the start of a stop string is held back. `final` says that no more text
        will come, so nothing is held back.
        """
        if self.found or not self._stops:
            return "" if self.found else text
        text = self._held + text
        ends = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if ends:
            end, safe = min(ends)
            self.found = text[safe:end]
        else:
            safe = first_marker(text, self._stops, final)[0]
        self._held = text[safe:]
        return text[:safe]


class MarkedDecoder:
    """A streaming detokenizer that replaces each delimiter token with a one-character code.

    The codes let a parser tell a token such as `<think>` from the same characters in prose. The
    bytes of an incomplete UTF-8 character are held back.
    """

    def __init__(self, tokenizer: Tokenizer, markers: Markers, stops: Sequence[str] = ()) -> None:
        """Create a streaming detokenizer for one completion.

        Each token in `markers` is emitted as a one-character code. Any other control token is
        dropped, unless the token's string is one of the stop strings in `stops`.
        """
        self._tokenizer = tokenizer
        hidden = {id_: "" for id_, spelling in tokenizer.special.items() if spelling not in stops}
        self._replacements: dict[int | None, str] = {None: "", **hidden, **markers.codes}  # type: ignore[dict-item]
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self.strips_space = False  # Drop a leading space from the next token that has text.

    def decode(self, token_id: int | None, final: bool = False) -> str:
        replacement = self._replacements.get(token_id)
        if replacement is not None:
            return self._characters.decode(b"", final or bool(replacement)) + replacement
        data = self._tokenizer.token_bytes(token_id or 0)
        if self.strips_space and data:
            data, self.strips_space = data.removeprefix(b" "), False
        return self._characters.decode(data, final)


class Reader:
    """Turns one completion's streamed tokens into text, reasoning and tool calls.

    `markup` is the parser that finds reasoning and tool calls. If `markup` is None, all of the
    output is plain text.
    """

    def __init__(
        self, decoder: MarkedDecoder, markup: MarkupParser | None, stops: Sequence[str]
    ) -> None:
        self._decoder = decoder
        self._markup = markup
        self._stops = StopStrings(stops)
        self.stopped = False  # By a stop string, or by the one call that was allowed.

    @property
    def is_reasoning(self) -> bool:
        return self._markup is not None and self._markup.is_reasoning

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def read(self, token_id: int | None, ending: Ending = None) -> Piece:
        """Return the text, reasoning and tool calls that one more token adds.

        The last call must set `ending`: "stop" if the model chose to stop, or "cut" if generation
        was cut short. In that call, `token_id` may be None.
        """
        final = ending is not None
        text = self._decoder.decode(token_id, final)
        if self._markup is None:
            piece = Piece(text)
        else:
            piece = self._markup.feed(text, ending)
            if self._markup.is_done:
                self.stopped = final = True
        piece.text = self._stops.feed(piece.text, final)
        self.stopped |= self._stops.found is not None
        return piece
