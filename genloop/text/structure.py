"""Builds the `CompletionReader` that parses a completion into text, reasoning and tool calls."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import compress, count

from genloop.text.markers import MarkerCodes
from genloop.text.markup import MarkupParser
from genloop.text.reader import CompletionReader, MarkingDetokenizer
from genloop.text.templates.probes import ChatFormat
from genloop.text.tool_calls import dialects
from genloop.text.tool_calls.calls import CallParser
from genloop.text.tool_calls.dialects import Dialect
from genloop.text.tool_calls.tools import ToolPolicy

_TAIL_TOKENS = 256  # How far back a prompt is searched for `<think>`, when the tag is unlikely.


class ParsingChatFormat(ChatFormat):
    """A model's chat format, with methods that build parsers for the model's completions."""

    def make_raw_reader(self, stop_strings: Sequence[str]) -> CompletionReader:
        """Return a reader that detokenizes output without parsing reasoning or tool calls."""
        detokenizer = MarkingDetokenizer(self.tokenizer, MarkerCodes({}), stop_strings)
        return CompletionReader(detokenizer, None, stop_strings)

    def make_reader(
        self,
        prompt: Sequence[int],
        tools: ToolPolicy,
        stop_strings: Sequence[str],
        is_constrained: bool,
        continues_message: bool,
    ) -> CompletionReader:
        """Return a reader that splits one completion into text, reasoning and tool calls.

        If `prompt` ends inside reasoning or a tool call, the reader starts there too. Set
        `is_constrained` if a grammar constrains the output. Set `continues_message` if the model
        will continue a partly written assistant message.
        """
        known, markers = self._syntax_with_tools if tools.allowed else self._syntax_without_tools
        parser = CallParser(known, markers, tools)
        markup = MarkupParser(self.reasoning, parser, markers, is_constrained)
        # Under a grammar, the output may begin with a tool call even if it continues a message.
        is_mid_answer = continues_message and not (is_constrained and tools.allowed)
        enabling_token = self.tokenizer.token_to_id(self.reasoning.enabling_token)
        markup.expects_reasoning = (
            enabling_token is not None and not is_constrained and enabling_token in prompt
        )
        tail = self._unfinished_markup(prompt, parser, markers, continues_message)
        markup.feed_prompt_tail(tail, is_mid_answer)
        detokenizer = MarkingDetokenizer(self.tokenizer, markers, stop_strings)
        detokenizer.strips_space = self.tokenizer.strips_first_space and not continues_message
        return CompletionReader(detokenizer, markup, stop_strings)

    @cached_property
    def _syntax_with_tools(self) -> tuple[list[Dialect], MarkerCodes]:
        """The tool-call syntaxes to parse if a request has tools, and their delimiter tokens.

        The model's own syntax comes first, followed by every other syntax with the same opening
        tag. For example, a model that should write JSON after `<tool_call>` may write XML instead.
        """
        own = self.call_format.dialect
        known = [own, *(d for d in dialects.DIALECTS if own.opener == d.opener != "" and d != own)]
        return known, MarkerCodes.from_syntaxes([self.reasoning, *known], self.tokenizer)

    @cached_property
    def _syntax_without_tools(self) -> tuple[list[Dialect], MarkerCodes]:
        """The tool-call syntaxes to parse if a request has no tools, and their delimiter tokens.

        A model may write a call even without tools. Only syntaxes that open with a special token
        are included, since any other opening could be ordinary prose.
        """
        controls = set(self.tokenizer.special_tokens.values())
        known = [dialect for dialect in dialects.DIALECTS if dialect.opener in controls]
        return known, MarkerCodes.from_syntaxes([self.reasoning, *known], self.tokenizer)

    def _unfinished_markup(
        self,
        prompt: Sequence[int],
        parser: CallParser,
        markers: MarkerCodes,
        continues_message: bool,
    ) -> str:
        """Return the end of a prompt, for the output parser to read before the model's output.

        A prompt may end inside reasoning or a tool call, and the parser needs to know that. The
        result runs from the last `<think>` in the final turn, or else from the last `<tool_call>`.
        It is "" if that turn has neither tag. The actual tags depend on the model family.
        """
        is_turn_marker = (self.marker_tokens.keys() - markers.codes.keys()).__contains__
        length = next(compress(count(), map(is_turn_marker, reversed(prompt))), len(prompt))
        turn = prompt[len(prompt) - length :]
        opener = markers.mark(self.reasoning.opener)
        if not markers.has_marker_token(opener) and (
            thought := self._unclosed_plain_reasoning(turn, continues_message)
        ):
            return thought
        for start in (opener, *parser.dialects_by_opener):
            token = markers.ids.get(start[0])
            if token is not None and token in turn:
                last = len(turn) - 1 - turn[::-1].index(token)
                return "".join(map(MarkingDetokenizer(self.tokenizer, markers).decode, turn[last:]))
        return ""

    def _unclosed_plain_reasoning(self, turn: Sequence[int], continues_message: bool) -> str:
        """If a prompt ends inside reasoning, return its text from `<think>` on, or else "".

        This method is for models in which `<think>` is not a single token. It decodes `turn`, the
        tokens of the prompt's last turn, and searches the text for the tag.
        """
        opener, closer = self.reasoning.opener, self.reasoning.closer
        # To save time, search only the end of the turn unless the tag is likely to be there.
        is_likely = continues_message or (self.template and opener in self.template.source)
        text = self.tokenizer.decode_quickly(turn if is_likely else turn[-_TAIL_TOKENS:])
        before, found, thought = text.rpartition(opener)
        # A user can type the tag too, so it must begin the assistant's message or end the prompt.
        begins_answer = re.search(r"(^|assistant|model)\W*$", before[-40:], re.I)
        is_open = found and closer not in thought and (begins_answer or not thought.strip())
        return opener + thought if is_open else ""
