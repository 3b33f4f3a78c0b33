"""From messages and tools to token ids, through the model's chat template."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

from genloop.text.messages import flatten
from genloop.text.structure import Structure
from genloop.text.templates import probes, repairs
from genloop.text.templates.declarations import Declarations
from genloop.text.templates.escaping import Escaper
from genloop.text.templates.history import HistoryFitter, has_adjacent_answers, has_tool_use
from genloop.text.templates.template import ChatTemplate, Message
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
    def __init__(self, template: ChatTemplate, structure: Structure) -> None:
        self._template = template
        self._structure = structure
        self._escaper = Escaper(structure.tokenizer, structure.marker_tokens)
        self._declarations = Declarations(template)
        self._plain_fitter = HistoryFitter(template, probes.CallFormat(), structure.reasoning)
        self._prints_documents = cache(partial(probes.prints_documents, template))
        self._places_in_result = cache(self._probe_media_in_result)

    def encode(self, messages: list[Message], rendering: Rendering) -> list[int]:
        """The messages are normalised. Each image or clip gives one placeholder."""
        tools = self._declared(rendering.tools)
        variables = dict(rendering.variables)
        prompts = variables.pop("add_generation_prompt", rendering.add_generation_prompt)
        if rendering.thinking is not None:
            variables["enable_thinking"] = rendering.thinking
        mark = self._escaper.choose_mark([messages, tools, variables])
        if not rendering.allow_special_tokens:
            messages = [self._escaped(message, mark) for message in messages]
            tools, variables = self._escaper.escape([tools, variables], mark)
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
            text = self._left_open(messages, tools, rendering, mark)
        else:
            text = self._render(messages, tools, rendering, mark, prompts)
        return self._escaper.encode(text, mark)

    def _keeps_content(self, message: Message, plain_roles: tuple[str, ...]) -> bool:
        """Whether the template gets a message's content as it is. Otherwise parts become text."""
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
        call_format = self._structure.call_format
        if not call_format.is_known:
            warn(
                f"The chat template in {self._template.origin} shows no way to write a tool call "
                "that genloop can read, so this model's calls may come back as text. Use "
                "tool_choice='required', or add its dialect as docs/tools.md describes."
            )
        return [self._declarations.fit(t) for t in tools] if call_format.declares_tools else tools

    def _escaped(self, message: Message, mark: str) -> Message:
        """Clients keep reasoning at the start of an answer, as `<think>...</think>`. That stays."""
        escaped: Message = self._escaper.escape(message, mark)
        style, content = self._structure.reasoning, message["content"]
        is_answer = message["role"] == "assistant" and isinstance(content, str)
        if is_answer and not style.is_anywhere and content.lstrip().startswith(style.opener):
            space, _, rest = content.partition(style.opener)
            thought, closer, answer = rest.partition(style.closer)
            thought, answer = self._escaper.escape([thought, answer], mark)
            escaped["content"] = space + style.opener + thought + closer + answer
        return escaped

    def _render(
        self,
        messages: list[Message],
        tools: list[Message],
        rendering: Rendering,
        mark: str,
        prompts: bool = True,
    ) -> str:
        def render(messages: list[Message], tools: list[Message]) -> str:
            return self._template.render(messages, tools, prompts, **rendering.variables)

        if tools or has_tool_use(messages):
            text = self._fitter.render(messages, tools, render, prompts)
        elif has_adjacent_answers(messages) or any(m["role"] == "system" for m in messages):
            text = self._plain_fitter.render(messages, tools, render, prompts)
        else:  # Every template is written for such chats, so it is probed only on suspicion.
            text = render(messages, tools)
            if len(messages) > 1 and not _has_texts(text, messages):
                text = self._plain_fitter.render(messages, tools, render, prompts)
        # A template that prints a value as Python does, or as ASCII, writes the mark as an escape.
        return text.replace(ascii(mark)[1:-1], mark)

    def _left_open(
        self, messages: list[Message], tools: list[Message], rendering: Rendering, mark: str
    ) -> str:
        """The prompt up to the end of the last message's text, or else of its reasoning."""
        earlier, last = messages[:-1], messages[-1]
        if last["role"] != "assistant" or "tool_calls" in last or not earlier:
            raise ArgumentError(
                "continue_final_message needs the messages to end with an answer from the "
                "assistant that has no tool calls."
            )
        content = flatten(last, rendering.placeholders)["content"]
        style = self._structure.reasoning
        if not content and "reasoning" not in last:
            return self._render(earlier, tools, rendering, mark)
        if not content:
            return self._in_thought(
                self._render(earlier, tools, rendering, mark), last["reasoning"]
            )
        if (thought := style.open_thought(content)) is not None:
            return self._in_thought(self._render(earlier, tools, rendering, mark), thought)
        end = mark * 2  # Escaping never puts two together.
        text = self._render(
            [*earlier, last | {"content": content + end}], tools, rendering, mark, prompts=False
        )
        if end not in text:
            raise ArgumentError(
                "The chat template does not print the last message, so it cannot be continued."
            )
        return text[: text.rindex(end)]

    def _in_thought(self, prompt: str, thought: str) -> str:
        """The generation prompt may itself end with an empty thought, open or closed."""
        style = self._structure.reasoning
        opener, closer = re.escape(style.opener + style.label), re.escape(style.closer)
        prompt = re.sub(rf"(?:{opener}\s*(?:{closer}\s*)?|{closer}\s*)\Z", "", prompt)
        return prompt + style.opener + style.label + ("" if style.header else "\n") + thought

    def _probe_media_in_result(self, kind: MediaKind) -> bool:
        return probes.places_media_in_result(self._template, self._structure.call_format, kind)

    @cached_property
    def _fitter(self) -> HistoryFitter:
        return HistoryFitter(self._template, self._structure.call_format, self._structure.reasoning)


def _has_texts(prompt: str, messages: list[Message]) -> bool:
    """Whether the prompt has each message's text, in order."""
    at = 0
    for message in messages:
        if isinstance(message["content"], str):
            text = message["content"].strip()
            if (at := prompt.find(text, at)) < 0:
                return False
            at += len(text)
    return True
