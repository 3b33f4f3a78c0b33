"""Turns a stream of generated tokens into text, reasoning and tool calls.

Only whole characters are emitted, and the text ends at the first stop string.
"""

import codecs
from collections.abc import Sequence

from genloop.text.markers import MarkerCodes
from genloop.text.markup import EndReason, MarkupParser, OutputDelta, find_first_marker
from genloop.text.tokenizer import Tokenizer


class StopStringMatcher:
    """Cuts streamed text at the first stop string, even one that spans several chunks.

    If stop strings overlap, the one that ends first wins.
    """

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stops, self._held = stop_strings, ""
        self.matched: str | None = None

    def feed(self, text: str, is_final: bool = False) -> str:
        """Return the part of the streamed text that is now safe to emit.

        Text that may begin a stop string is held back, unless `is_final` says the stream has ended.
        """
        if self.matched or not self._stops:
            return "" if self.matched else text
        text = self._held + text
        ends = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if ends:
            end, safe = min(ends)
            self.matched = text[safe:end]
        else:
            safe = find_first_marker(text, self._stops, is_final)[0]
        self._held = text[safe:]
        return text[:safe]


class MarkingDetokenizer:
    """A streaming detokenizer that writes a marker token, such as `<think>`, as one character.

    That stand-in character lets a parser tell the token from ordinary tokens that spell the same
    text. The bytes of an incomplete UTF-8 character are held back.
    """

    def __init__(
        self, tokenizer: Tokenizer, markers: MarkerCodes, stop_strings: Sequence[str] = ()
    ) -> None:
        """Create a streaming detokenizer for one completion.

        Each token in `markers`, such as `<think>`, decodes to one reserved character. Any other
        special token decodes to "", unless it is one of the `stop_strings`, which must stay in the
        text to be matched.
        """
        self._tokenizer = tokenizer
        special = tokenizer.special_tokens
        hidden = {id_: "" for id_, spelling in special.items() if spelling not in stop_strings}
        self._replacements: dict[int | None, str] = {None: "", **hidden, **markers.codes}  # type: ignore[dict-item]
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.strips_space = False  # Drop a leading space from the next token that has text.

    def decode(self, token_id: int | None, is_final: bool = False) -> str:
        replacement = self._replacements.get(token_id)
        if replacement is not None:
            return self._utf8_decoder.decode(b"", is_final or bool(replacement)) + replacement
        data = self._tokenizer.token_bytes(token_id or 0)
        if self.strips_space and data:
            data, self.strips_space = data.removeprefix(b" "), False
        return self._utf8_decoder.decode(data, is_final)


class CompletionReader:
    """Turns one completion's streamed tokens into text, reasoning and tool calls.

    If `parser` is None, all of the output is plain text.
    """

    def __init__(
        self,
        detokenizer: MarkingDetokenizer,
        parser: MarkupParser | None,
        stop_strings: Sequence[str],
    ) -> None:
        self._detokenizer = detokenizer
        self._parser = parser
        self._stops = StopStringMatcher(stop_strings)
        self.stopped = False  # By a stop string, or by a tool call when only one is allowed.

    @property
    def is_reasoning(self) -> bool:
        return self._parser is not None and self._parser.is_reasoning

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched

    def read(self, token_id: int | None, end_reason: EndReason = None) -> OutputDelta:
        """Return the text, reasoning and tool calls that one more token adds.

        The last call must set `end_reason`: "stop" if the model chose to stop, or "cut" if
        generation was cut short. In that call, `token_id` may be None.
        """
        is_final = end_reason is not None
        text = self._detokenizer.decode(token_id, is_final)
        if self._parser is None:
            delta = OutputDelta(text)
        else:
            delta = self._parser.feed(text, end_reason)
            if self._parser.is_done:
                self.stopped = is_final = True
        delta.text = self._stops.feed(delta.text, is_final)
        self.stopped |= self._stops.matched is not None
        return delta
