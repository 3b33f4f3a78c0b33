"""Builds the `Reader` that parses a completion into text, reasoning and tool calls."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import compress, count

from genloop.text.markers import Markers
from genloop.text.markup import MarkupParser
from genloop.text.reader import MarkedDecoder, Reader
from genloop.text.templates.probes import ChatFormat
from genloop.text.tool_calls import dialects
from genloop.text.tool_calls.calls import CallParser
from genloop.text.tool_calls.dialects import Dialect
from genloop.text.tool_calls.tools import ToolUse

_TAIL_TOKENS = 256  # How much of a prompt is searched for an opener that is unlikely to be there.


class Structure(ChatFormat):
    """A model's chat format, with methods that build parsers for the model's completions."""

    def raw_reader(self, stops: Sequence[str]) -> Reader:
        """Return a `Reader` that detokenizes output without parsing reasoning or tool calls."""
        return Reader(MarkedDecoder(self.tokenizer, Markers({}), stops), None, stops)

    def reader(
        self,
        prompt: Sequence[int],
        tools: ToolUse,
        stops: Sequence[str],
        is_constrained: bool,
        continues: bool,
    ) -> Reader:
        """Return a `Reader` that splits one completion into text, reasoning and tool calls.

        The reader starts inside any reasoning or tool call that the prompt left open. `stops` are
        the stop strings. `is_constrained` says that a grammar constrains the completion.
        `continues` says that the prompt ends partway through the assistant's message.
        """
        known, markers = self._with_tools if tools.allowed else self._without_tools
        parser = CallParser(known, markers, tools)
        markup = MarkupParser(self.reasoning, parser, markers, is_constrained)
        # A grammar may begin with a call, however much of the message is already written.
        is_mid_answer = continues and not (is_constrained and tools.allowed)
        enabling_token = self.tokenizer.id_of(self.reasoning.enabling_token)
        markup.awaits_thought = (
            enabling_token is not None and not is_constrained and enabling_token in prompt
        )
        markup.resume(self._unfinished_markup(prompt, parser, markers, continues), is_mid_answer)
        decoder = MarkedDecoder(self.tokenizer, markers, stops)
        decoder.strips_space = self.tokenizer.strips_first_space and not continues
        return Reader(decoder, markup, stops)

    @cached_property
    def _with_tools(self) -> tuple[list[Dialect], Markers]:
        """The tool-call syntaxes to parse when tools are offered, and their delimiter tokens.

        The model's own syntax comes first. Others with the same opening delimiter follow, since
        models sometimes write those by mistake.
        """
        own = self.call_format.dialect
        known = [own, *(d for d in dialects.DIALECTS if own.opener == d.opener != "" and d != own)]
        return known, Markers.of([self.reasoning, *known], self.tokenizer)

    @cached_property
    def _without_tools(self) -> tuple[list[Dialect], Markers]:
        """The tool-call syntaxes to parse when no tools are offered, and their delimiter tokens.

        A syntax is included only if its calls open with a control token, since any other opening
        could be ordinary prose.
        """
        controls = set(self.tokenizer.special.values())
        known = [dialect for dialect in dialects.DIALECTS if dialect.opener in controls]
        return known, Markers.of([self.reasoning, *known], self.tokenizer)

    def _unfinished_markup(
        self, prompt: Sequence[int], parser: CallParser, markers: Markers, continues: bool
    ) -> str:
        """Return the end of the prompt that may hold unclosed reasoning or an unclosed tool call.

        The result starts at the last delimiter that opens reasoning or a call in the prompt's final
        turn. If there is no such delimiter, return "". `continues` says that the prompt ends
        partway through the assistant's message.
        """
        is_turn_marker = (self.marker_tokens.keys() - markers.codes.keys()).__contains__
        length = next(compress(count(), map(is_turn_marker, reversed(prompt))), len(prompt))
        turn = prompt[len(prompt) - length :]
        opener = markers.mark(self.reasoning.opener)
        if not markers.has_token(opener) and (
            thought := self._open_thought_in_text(turn, continues)
        ):
            return thought
        for start in (opener, *parser.opened_by):
            token = markers.ids.get(start[0])
            if token is not None and token in turn:
                last = len(turn) - 1 - turn[::-1].index(token)
                return "".join(map(MarkedDecoder(self.tokenizer, markers).decode, turn[last:]))
        return ""

    def _open_thought_in_text(self, turn: Sequence[int], continues: bool) -> str:
        """Return the unclosed reasoning in the prompt's final turn, with its opening tag.

        Return "" if no reasoning is open. This method is for models whose `<think>` tag is not a
        single token. A user can type such a tag, so the tag counts only at the start of the
        assistant's message or at the very end of the prompt.

        `continues` says that the prompt ends partway through the assistant's message.
        """
        opener, closer = self.reasoning.opener, self.reasoning.closer
        is_likely = continues or (self.template and opener in self.template.source)
        text = self.tokenizer.decode_quickly(turn if is_likely else turn[-_TAIL_TOKENS:])
        before, found, thought = text.rpartition(opener)
        begins_answer = re.search(r"(^|assistant|model)\W*$", before[-40:], re.I)
        is_open = found and closer not in thought and (begins_answer or not thought.strip())
        return opener + thought if is_open else ""
