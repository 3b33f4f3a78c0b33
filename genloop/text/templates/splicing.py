"""Putting what a model said before its calls back in that place, whatever its template does.

Gemma-4's template prints that text after the calls' results, and then closes the turn. Other
templates drop it. So the template renders the calls alone, and the text is spliced into its output.
"""

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from genloop.text.templates.probes import CallFormat
from genloop.text.templates.repairs import has_text_and_calls
from genloop.text.templates.template import Message
from genloop.text.tool_calls.dialects import Reasoning

Render = Callable[[list[Message]], str]


@dataclass(frozen=True)
class Splicer:
    anchor: str  # What the template prints where a message's calls begin.
    before: str = ""  # What the model writes around the text.
    after: str = ""

    @classmethod
    def of(cls, call_format: CallFormat, style: Reasoning) -> "Splicer | None":
        """None if nothing shows where a model's calls begin."""
        if not (call_format.prints_calls and call_format.is_known and call_format.dialect.opener):
            return None
        if style.header:
            return cls(style.next_message, style.next_message + style.remark_header, style.closer)
        return cls(call_format.dialect.opener)

    def render(self, messages: list[Message], render: Render) -> str:
        """A random tag on the name of a message's first call shows where that call is printed."""
        tag = f"tag{uuid.uuid4().hex}"
        texts = {str(i): m["content"] for i, m in enumerate(messages) if has_text_and_calls(m)}
        tagged = [
            _tagged(message, f"{tag}{i}_") if str(i) in texts else message
            for i, message in enumerate(messages)
        ]
        pieces = re.split(rf"{tag}(\d+)_", render(tagged))  # A message's index is each second one.
        for at in range(1, len(pieces), 2):
            earlier, anchor, call = pieces[at - 1].rpartition(self.anchor)
            if anchor and (text := texts.pop(pieces[at], None)):
                pieces[at - 1] = earlier + self.before + text + self.after + anchor + call
        return "".join(pieces[::2])


def _tagged(message: Message, tag: str) -> Message:
    first, *rest = message["tool_calls"]
    function = first["function"] | {"name": tag + first["function"]["name"]}
    return message | {"content": "", "tool_calls": [first | {"function": function}, *rest]}
