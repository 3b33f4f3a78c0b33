"""Turns messages and tools into token ids, through the model's chat template."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

from genloop.text.messages import Message, flatten
from genloop.text.templates import probes, repairs
from genloop.text.templates.declarations import Declarations
from genloop.text.templates.escaping import Escaper
from genloop.text.templates.history import HistoryRepairer, has_adjacent_answers, has_tool_use
from genloop.text.templates.template import ChatTemplate
from genloop_models.errors import ArgumentError, warn
from genloop_models.package.media import MediaKind


@dataclass(frozen=True)
class Rendering:
    """The options that decide how messages become a prompt."""

    tools: list[Message]
    thinking: bool | None
    allow_special_tokens: bool
    placeholders: Mapping[MediaKind, str]  # The spelling of the token for each kind of media.
    add_generation_prompt: bool
    continue_final_message: bool
    variables: Mapping[str, Any] = field(default_factory=dict)  # More for the template to read.


class Renderer:
    """Turns conversations into token ids, through one chat template.

    Before rendering, delimiters inside messages are escaped, and any history that the template
    would misprint is rewritten.
    """

    def __init__(self, template: ChatTemplate, chat_format: probes.ChatFormat) -> None:
        self._template = template
        self._format = chat_format
        self._escaper = Escaper(chat_format.tokenizer, chat_format.marker_tokens)
        self._declarations = Declarations(template)
        self._plain_repairer = HistoryRepairer(template, probes.CallFormat(), chat_format.reasoning)
        self._prints_documents = cache(partial(probes.prints_documents, template))
        self._places_in_result = cache(self._probe_media_in_result)

    def encode(self, messages: list[Message], rendering: Rendering) -> list[int]:
        """Return the token ids of normalised messages, with one placeholder per image or clip."""
        tools = self._declared(rendering.tools)
        variables = dict(rendering.variables)
        wants_answer = variables.pop("add_generation_prompt", rendering.add_generation_prompt)
        if rendering.thinking is not None:
            variables["enable_thinking"] = rendering.thinking
        sentinel = self._escaper.choose_sentinel([messages, tools, variables])
        if not rendering.allow_special_tokens:
            messages = [self._escaped(message, sentinel) for message in messages]
            tools, variables = self._escaper.escape([tools, variables], sentinel)
        rendering = replace(rendering, variables=variables)
        # Repairs move the assistant's text about, so beside calls it has to be plain.
        plain_roles = ("system", "assistant") if has_tool_use(messages) else ("system",)
        messages = [
            m if self._keeps_content(m, plain_roles) else flatten(m, rendering.placeholders)
            for m in messages
        ]
        if variables.get("documents") and not self._prints_documents(bool(tools)):
            messages = repairs.documents_in_system_prompt(messages, variables["documents"])
        if rendering.continue_final_message:
            text = self._render_unfinished(messages, tools, rendering, sentinel)
        else:
            text = self._render(messages, tools, rendering, sentinel, wants_answer)
        return self._escaper.encode(text, sentinel)

    def _keeps_content(self, message: Message, plain_roles: tuple[str, ...]) -> bool:
        """Return whether a message's content can be passed to the template unchanged.

        If not, the content is a list of parts that must first be joined into one string.
        `plain_roles` are the roles whose content must always be a string.
        """
        role, content = message["role"], message["content"]
        if isinstance(content, str):
            return True
        if role in plain_roles or not self._template.takes_parts:
            return False
        if role != "tool":
            return True
        kinds = {part["type"] for part in content} - {"text"}
        return bool(kinds) and all(map(self._places_in_result, kinds))

    def _declared(self, tools: list[Message]) -> list[Message]:
        if not tools:
            return []
        call_format = self._format.call_format
        if not call_format.is_known:
            warn(
                f"The chat template in {self._template.origin} shows no way to write a tool call "
                "that genloop can read, so this model's calls may come back as text. Use "
                "tool_choice='required', or add its dialect (see docs/internals/templates.md)."
            )
        return [self._declarations.adapt(t) for t in tools] if call_format.declares_tools else tools

    def _escaped(self, message: Message, sentinel: str) -> Message:
        """Escape the delimiters in a message, so that they are encoded as plain text.

        Escaping inserts the character `sentinel` into each delimiter. The tags of a
        `<think>...</think>` at the start of an assistant's message are not escaped, because clients
        store reasoning in that form.
        """
        escaped: Message = self._escaper.escape(message, sentinel)
        style, content = self._format.reasoning, message["content"]
        is_answer = message["role"] == "assistant" and isinstance(content, str)
        if is_answer and not style.is_anywhere and content.lstrip().startswith(style.opener):
            space, _, rest = content.partition(style.opener)
            thought, closer, answer = rest.partition(style.closer)
            thought, answer = self._escaper.escape([thought, answer], sentinel)
            escaped["content"] = space + style.opener + thought + closer + answer
        return escaped

    def _render(
        self,
        messages: list[Message],
        tools: list[Message],
        rendering: Rendering,
        sentinel: str,
        wants_answer: bool = True,
    ) -> str:
        def render(messages: list[Message], tools: list[Message]) -> str:
            return self._template.render(messages, tools, wants_answer, **rendering.variables)

        if tools or has_tool_use(messages):
            text = self._repairer.render(messages, tools, render, wants_answer)
        elif has_adjacent_answers(messages) or any(m["role"] == "system" for m in messages):
            text = self._plain_repairer.render(messages, tools, render, wants_answer)
        else:  # Templates are written for such chats, so probe only if some text goes missing.
            text = render(messages, tools)
            if len(messages) > 1 and not _has_texts(text, messages):
                text = self._plain_repairer.render(messages, tools, render, wants_answer)
        # A template that prints a value as Python does, or as ASCII, escapes the sentinel.
        return text.replace(ascii(sentinel)[1:-1], sentinel)

    def _render_unfinished(
        self, messages: list[Message], tools: list[Message], rendering: Rendering, sentinel: str
    ) -> str:
        """Render a prompt from which the model continues the assistant's last message.

        The prompt stops right after that message's text. If the message has only reasoning, the
        prompt stops after the reasoning. `sentinel` is the character that was inserted into the
        messages to escape delimiters.
        """
        earlier, last = messages[:-1], messages[-1]
        if last["role"] != "assistant" or "tool_calls" in last or not earlier:
            raise ArgumentError(
                "continue_final_message needs the messages to end with an answer from the "
                "assistant that has no tool calls."
            )
        content = flatten(last, rendering.placeholders)["content"]
        style = self._format.reasoning
        if not content and "reasoning" not in last:
            return self._render(earlier, tools, rendering, sentinel)
        if not content:
            return self._with_open_thought(
                self._render(earlier, tools, rendering, sentinel), last["reasoning"]
            )
        if (thought := style.open_thought(content)) is not None:
            return self._with_open_thought(
                self._render(earlier, tools, rendering, sentinel), thought
            )
        end = sentinel * 2  # Escaping never puts two together.
        text = self._render(
            [*earlier, last | {"content": content + end}],
            tools,
            rendering,
            sentinel,
            wants_answer=False,
        )
        if end not in text:
            raise ArgumentError(
                "The chat template does not print the last message, so it cannot be continued."
            )
        return text[: text.rindex(end)]

    def _with_open_thought(self, prompt: str, thought: str) -> str:
        """Append `thought` to a prompt as unclosed reasoning, for the model to continue.

        Any empty reasoning block at the prompt's end, such as `<think></think>`, is removed first.
        """
        style = self._format.reasoning
        opener, closer = re.escape(style.opener + style.label), re.escape(style.closer)
        prompt = re.sub(rf"(?:{opener}\s*(?:{closer}\s*)?|{closer}\s*)\Z", "", prompt)
        return prompt + style.opener + style.label + ("" if style.header else "\n") + thought

    def _probe_media_in_result(self, kind: MediaKind) -> bool:
        return probes.places_media_in_result(self._template, self._format.call_format, kind)

    @cached_property
    def _repairer(self) -> HistoryRepairer:
        return HistoryRepairer(self._template, self._format.call_format, self._format.reasoning)


def _has_texts(prompt: str, messages: list[Message]) -> bool:
    """Return whether the prompt contains each message's text, in order."""
    at = 0
    for message in messages:
        if isinstance(message["content"], str):
            text = message["content"].strip()
            if (at := prompt.find(text, at)) < 0:
                return False
            at += len(text)
    return True
