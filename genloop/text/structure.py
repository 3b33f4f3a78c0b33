"""How one model marks the parts of a conversation, and readers that follow those marks."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import compress, count

from genloop.text.markers import Markers
from genloop.text.markup import Markup
from genloop.text.reader import MarkedDecoder, Reader
from genloop.text.templates import probes
from genloop.text.templates.template import ChatTemplate
from genloop.text.tokenizer import Tokenizer
from genloop.text.tool_calls import dialects
from genloop.text.tool_calls.calls import CallParser
from genloop.text.tool_calls.dialects import Dialect, Reasoning
from genloop.text.tool_calls.tools import ToolUse

_SPELT_THOUGHT_TOKENS = 256


class Structure:
    """Each fact is found when it is first needed, so loading renders nothing."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None) -> None:
        self.tokenizer = tokenizer
        self._template = template

    @cached_property
    def reasoning(self) -> Reasoning:
        return probes.find_reasoning(self._template, self.tokenizer)

    @cached_property
    def call_format(self) -> probes.CallFormat:
        return probes.find_call_format(self._template, self.tokenizer)

    @cached_property
    def marker_tokens(self) -> dict[int, str]:
        """The spelling of each token that plain text must never become."""
        return probes.find_markers(self._template, self.tokenizer)

    @cached_property
    def turn_end(self) -> int | None:
        """The token with which the template ends an answer."""
        return probes.find_turn_end(self._template, self.tokenizer) if self._template else None

    def ends_turn(self, token: int, has_tools: bool) -> bool:
        """Whether the template ends an answer with this token, or a turn of calls."""
        if token not in self.tokenizer.added:
            return False
        return token == self.turn_end or (has_tools and token == self.call_format.turn_end)

    def raw_reader(self, stops: Sequence[str]) -> Reader:
        return Reader(MarkedDecoder(self.tokenizer, Markers({}), stops), None, stops)

    def reader(
        self,
        prompt: Sequence[int],
        tools: ToolUse,
        stops: Sequence[str],
        is_constrained: bool,
        continues: bool,
    ) -> Reader:
        """It starts where the prompt leaves off. `continues` says that is inside a message."""
        known, markers = self._with_tools if tools.allowed else self._without_tools
        parser = CallParser(known, markers, tools)
        markup = Markup(self.reasoning, parser, markers, is_constrained)
        # A grammar may begin with a call, however much of the message is already written.
        is_mid_answer = continues and not (is_constrained and tools.allowed)
        switch = self.tokenizer.id_of(self.reasoning.switch)
        markup.awaits_thought = switch is not None and not is_constrained and switch in prompt
        markup.resume(self._open_end(prompt, parser, markers, continues), is_mid_answer)
        decoder = MarkedDecoder(self.tokenizer, markers, stops)
        decoder.strips_space = self.tokenizer.strips_first_space and not continues
        return Reader(decoder, markup, stops)

    @cached_property
    def _with_tools(self) -> tuple[list[Dialect], Markers]:
        """The model's dialect, then others with the same opener, into which models do slip."""
        own = self.call_format.dialect
        known = [own, *(d for d in dialects.DIALECTS if own.opener == d.opener != "" and d != own)]
        return known, Markers.of([self.reasoning, *known], self.tokenizer)

    @cached_property
    def _without_tools(self) -> tuple[list[Dialect], Markers]:
        """With no tools on offer, only a control token opens a call."""
        controls = set(self.tokenizer.special.values())
        known = [dialect for dialect in dialects.DIALECTS if dialect.opener in controls]
        return known, Markers.of([self.reasoning, *known], self.tokenizer)

    def _open_end(
        self, prompt: Sequence[int], parser: CallParser, markers: Markers, continues: bool
    ) -> str:
        """The marked text of the prompt's last turn, from where its reasoning or a call begins."""
        is_turn_marker = (self.marker_tokens.keys() - markers.codes.keys()).__contains__
        length = next(compress(count(), map(is_turn_marker, reversed(prompt))), len(prompt))
        turn = prompt[len(prompt) - length :]
        opener = markers.mark(self.reasoning.opener)
        if not markers.has_token(opener) and (thought := self._spelt_thought(turn, continues)):
            return thought
        for start in (opener, *parser.opened_by):
            token = markers.ids.get(start[0])
            if token is not None and token in turn:
                last = len(turn) - 1 - turn[::-1].index(token)
                return "".join(map(MarkedDecoder(self.tokenizer, markers).decode, turn[last:]))
        return ""

    def _spelt_thought(self, turn: Sequence[int], continues: bool) -> str:
        """An open thought whose opener is no token. A user can type that, so it counts only where
        an answer begins, or at the very end.
        """
        opener, closer = self.reasoning.opener, self.reasoning.closer
        is_likely = continues or (self._template and opener in self._template.source)
        text = self.tokenizer.decode_quickly(turn if is_likely else turn[-_SPELT_THOUGHT_TOKENS:])
        before, found, thought = text.rpartition(opener)
        begins_answer = re.search(r"(^|assistant|model)\W*$", before[-40:], re.I)
        is_open = found and closer not in thought and (begins_answer or not thought.strip())
        return opener + thought if is_open else ""
