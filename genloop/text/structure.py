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

        The reader resumes any reasoning or call left open in `prompt`. If `is_constrained`, the
        output follows a grammar, and no call may start mid-response. If `continues_message`, the
        output is read as the rest of an unfinished assistant message.
        """
        known, markers = self._syntax_with_tools if tools.allowed else self._syntax_without_tools
        parser = CallParser(known, markers, tools)
        markup = MarkupParser(self.reasoning, parser, markers, is_constrained)
        # A grammar may begin with a call, however much of the message is already written.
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
        """The tool-call syntaxes to parse when tools are offered, and their marker tokens.

        The model's own syntax comes first. Other syntaxes with the same opening tag follow, since
        models mix such syntaxes up. The marker tokens are tags such as `<tool_call>` and `<think>`.
        """
        own = self.call_format.dialect
        known = [own, *(d for d in dialects.DIALECTS if own.opener == d.opener != "" and d != own)]
        return known, MarkerCodes.from_syntaxes([self.reasoning, *known], self.tokenizer)

    @cached_property
    def _syntax_without_tools(self) -> tuple[list[Dialect], MarkerCodes]:
        """The tool-call syntaxes to parse when no tools are offered, and their marker tokens.

        A model may write a call anyway. Only a call that opens with a special token is recognised,
        since any other opening could be ordinary prose.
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
        """Return the end of the prompt that may hold unclosed reasoning or an unclosed tool call.

        The result starts at the final turn's last `<think>` (or equivalent), or else at that turn's
        last tool call. With neither, the result is "". Set `continues_message` if the prompt ends
        mid-reply. That widens the search for a `<think>` that spans several tokens.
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
        """Return the unclosed `<think>` block that ends a prompt, tag included, or else "".

        This is for models that have no single token for `<think>`. `turn` is the prompt's last
        turn. All of `turn` is searched if `continues_message` is true or the chat template uses the
        tag. Otherwise only the end of `turn` is searched.
        """
        opener, closer = self.reasoning.opener, self.reasoning.closer
        is_likely = continues_message or (self.template and opener in self.template.source)
        text = self.tokenizer.decode_quickly(turn if is_likely else turn[-_TAIL_TOKENS:])
        before, found, thought = text.rpartition(opener)
        # A user can type the tag too, so it must begin the assistant's message or end the prompt.
        begins_answer = re.search(r"(^|assistant|model)\W*$", before[-40:], re.I)
        is_open = found and closer not in thought and (begins_answer or not thought.strip())
        return opener + thought if is_open else ""
