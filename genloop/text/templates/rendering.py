"""Turns messages and tools into token ids, through the model's chat template."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

from genloop.text.messages import Message, flatten_content
from genloop.text.templates import probes, repairs
from genloop.text.templates.declarations import ToolSchemaAdapter
from genloop.text.templates.escaping import MarkerEscaper
from genloop.text.templates.history import (
    HistoryRepairer,
    has_adjacent_assistant_turns,
    has_tool_use,
)
from genloop.text.templates.template import ChatTemplate
from genloop_models.errors import ArgumentError, warn
from genloop_models.package.media import MediaKind


@dataclass(frozen=True)
class RenderOptions:
    """The options that decide how messages become a prompt."""

    tools: list[Message]
    thinking: bool | None
    allow_special_tokens: bool
    placeholders: Mapping[MediaKind, str]  # The spelling of the token for each kind of media.
    add_generation_prompt: bool
    continue_final_message: bool
    variables: Mapping[str, Any] = field(default_factory=dict)  # More template variables.


class PromptRenderer:
    """Turns conversations into token ids, through one chat template.

    Strings such as `<|im_end|>` inside messages are escaped first. Messages may also be rewritten
    to suit the template. For example, an unsupported system message is merged into a user message.
    """

    def __init__(self, template: ChatTemplate, chat_format: probes.ChatFormat) -> None:
        self._template = template
        self._format = chat_format
        self._escaper = MarkerEscaper(chat_format.tokenizer, chat_format.marker_tokens)
        self._schema_adapter = ToolSchemaAdapter(template)
        self._plain_repairer = HistoryRepairer(template, probes.CallFormat(), chat_format.reasoning)
        self._prints_documents = cache(partial(probes.prints_documents, template))
        self._prints_media_in_result = cache(self._probe_media_in_result)

    def encode(self, messages: list[Message], options: RenderOptions) -> list[int]:
        """Apply the chat template to messages, and return the prompt's token ids.

        The messages must already be validated by `normalise`. Each image or audio clip becomes one
        placeholder token.
        """
        tools = self._adapt_tools(options.tools)
        variables = dict(options.variables)
        opens_turn = variables.pop("add_generation_prompt", options.add_generation_prompt)
        if options.thinking is not None:
            variables["enable_thinking"] = options.thinking
        sentinel = self._escaper.choose_sentinel([messages, tools, variables])
        if not options.allow_special_tokens:
            messages = [self._escape_message(message, sentinel) for message in messages]
            tools, variables = self._escaper.escape([tools, variables], sentinel)
        options = replace(options, variables=variables)
        # With tool calls, repairs may move the assistant's text, so that must be one string.
        text_roles = ("system", "assistant") if has_tool_use(messages) else ("system",)
        messages = [
            m if self._can_pass_content(m, text_roles) else flatten_content(m, options.placeholders)
            for m in messages
        ]
        if variables.get("documents") and not self._prints_documents(bool(tools)):
            messages = repairs.add_documents_to_system(messages, variables["documents"])
        if options.continue_final_message:
            text = self._render_continuation(messages, tools, options, sentinel)
        else:
            text = self._render(messages, tools, options, sentinel, opens_turn)
        return self._escaper.encode(text, sentinel)

    def _can_pass_content(self, message: Message, text_only_roles: tuple[str, ...]) -> bool:
        """Return whether the chat template can take a message's content as it is.

        A string always works. A list of parts must first be joined into a string if the template
        cannot print such lists, or if the message's role is in `text_only_roles`. A tool result
        stays a list only if it has images or audio, and the template can print them there.
        """
        role, content = message["role"], message["content"]
        if isinstance(content, str):
            return True
        if role in text_only_roles or not self._template.supports_content_parts:
            return False
        if role != "tool":
            return True
        kinds = {part["type"] for part in content} - {"text"}
        return bool(kinds) and all(map(self._prints_media_in_result, kinds))

    def _adapt_tools(self, tools: list[Message]) -> list[Message]:
        if not tools:
            return []
        call_format = self._format.call_format
        if not call_format.is_known:
            warn(
                f"The chat template in {self._template.origin} shows no way to write a tool call "
                "that genloop can read, so this model's calls may come back as text. Use "
                "tool_choice='required', or add its dialect (see docs/internals/templates.md)."
            )
        return [*map(self._schema_adapter.adapt, tools)] if call_format.declares_tools else tools

    def _escape_message(self, message: Message, sentinel: str) -> Message:
        """Keep strings such as `<|im_end|>` in a message from being encoded as those tokens.

        The character `sentinel` is inserted into each such string, and is removed again at
        encoding.
        """
        escaped: Message = self._escaper.escape(message, sentinel)
        syntax, content = self._format.reasoning, message["content"]
        is_answer = message["role"] == "assistant" and isinstance(content, str)
        can_hold_reasoning = is_answer and not syntax.can_open_anywhere
        # Clients store reasoning as a leading `<think>...</think>`, so leave those tags unescaped.
        if can_hold_reasoning and content.lstrip().startswith(syntax.opener):
            space, _, rest = content.partition(syntax.opener)
            thought, closer, answer = rest.partition(syntax.closer)
            thought, answer = self._escaper.escape([thought, answer], sentinel)
            escaped["content"] = space + syntax.opener + thought + closer + answer
        return escaped

    def _render(
        self,
        messages: list[Message],
        tools: list[Message],
        options: RenderOptions,
        sentinel: str,
        add_generation_prompt: bool = True,
    ) -> str:
        def render(messages: list[Message], tools: list[Message]) -> str:
            return self._template.render(
                messages, tools, add_generation_prompt, **options.variables
            )

        if tools or has_tool_use(messages):
            text = self._repairer.render(messages, tools, render, add_generation_prompt)
        elif has_adjacent_assistant_turns(messages) or any(m["role"] == "system" for m in messages):
            text = self._plain_repairer.render(messages, tools, render, add_generation_prompt)
        else:  # Templates are written for such chats, so probe only if some text goes missing.
            text = render(messages, tools)
            if len(messages) > 1 and not _contains_all_messages(text, messages):
                text = self._plain_repairer.render(messages, tools, render, add_generation_prompt)
        # A template that prints a value as Python does, or as ASCII, escapes the sentinel.
        return text.replace(ascii(sentinel)[1:-1], sentinel)

    def _render_continuation(
        self, messages: list[Message], tools: list[Message], options: RenderOptions, sentinel: str
    ) -> str:
        """Render a prompt from which the model continues the assistant's last message.

        The prompt ends with that message's text, or with the reasoning if there is no text.
        `sentinel` is a reserved character that temporarily marks where to cut the prompt.
        """
        earlier, last = messages[:-1], messages[-1]
        if last["role"] != "assistant" or "tool_calls" in last or not earlier:
            raise ArgumentError(
                "continue_final_message needs the messages to end with an answer from the "
                "assistant that has no tool calls."
            )
        content = flatten_content(last, options.placeholders)["content"]
        syntax = self._format.reasoning
        if not content and "reasoning" not in last:
            return self._render(earlier, tools, options, sentinel)
        if not content:
            prompt = self._render(earlier, tools, options, sentinel)
            return self._append_open_reasoning(prompt, last["reasoning"])
        if (thought := syntax.unclosed_reasoning(content)) is not None:
            prompt = self._render(earlier, tools, options, sentinel)
            return self._append_open_reasoning(prompt, thought)
        end = sentinel * 2  # Escaping never puts two together.
        tagged = [*earlier, last | {"content": content + end}]
        text = self._render(tagged, tools, options, sentinel, add_generation_prompt=False)
        if end not in text:
            raise ArgumentError(
                "The chat template does not print the last message, so it cannot be continued."
            )
        return text[: text.rindex(end)]

    def _append_open_reasoning(self, prompt: str, reasoning: str) -> str:
        """Append `<think>` and `reasoning` to a prompt, for the model to continue that reasoning.

        If the template already ended the prompt with `<think>` or `<think></think>`, those tags are
        removed first. The actual tags depend on the model family.
        """
        syntax = self._format.reasoning
        opener, closer = re.escape(syntax.opener + syntax.label), re.escape(syntax.closer)
        prompt = re.sub(rf"(?:{opener}\s*(?:{closer}\s*)?|{closer}\s*)\Z", "", prompt)
        return prompt + syntax.opener + syntax.label + ("" if syntax.header else "\n") + reasoning

    def _probe_media_in_result(self, kind: MediaKind) -> bool:
        return probes.prints_media_in_tool_result(self._template, self._format.call_format, kind)

    @cached_property
    def _repairer(self) -> HistoryRepairer:
        return HistoryRepairer(self._template, self._format.call_format, self._format.reasoning)


def _contains_all_messages(prompt: str, messages: list[Message]) -> bool:
    """Return whether the prompt contains each message's text, in order."""
    at = 0
    for message in messages:
        if isinstance(message["content"], str):
            text = message["content"].strip()
            if (at := prompt.find(text, at)) < 0:
                return False
            at += len(text)
    return True
