"""Reads requests for Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from genloop.server.interface import Body, Call, Served
from genloop.server.protocols.envelope import (
    NEEDS_STATE,
    Count,
    Envelope,
    Foreign,
    Items,
    RequestPart,
    Sender,
    or_foreign,
    report_ignored,
    text_as,
)
from genloop.server.protocols.messages_blocks import TextBlock, Turn, add_system
from genloop.server.protocols.translating import History, prompt_ids, require_distinct, unenforced
from genloop.text.messages import Message
from genloop_models.errors import ArgumentError


class CustomTool(RequestPart):
    INERT: ClassVar = {"cache_control", "eager_input_streaming"}
    NEUTRAL: ClassVar = {"defer_loading": False, "allowed_callers": ["direct"]}

    type: Literal["custom"]
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] | None = None
    strict: bool | None = None

    def translate(self) -> Body:
        own = {"name", "description", "input_schema", "strict"}
        tool = self.model_dump(include=own, exclude_none=True)
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            tool["description"] = f"{self.description or ''} Example inputs: {examples}".lstrip()
        return tool


def _with_type(tool: Any) -> Any:
    return tool | {"type": tool.get("type") or "custom"} if isinstance(tool, dict) else tool


Tool = Annotated[
    CustomTool | Foreign,
    or_foreign(CustomTool, r"(?!(custom|function)\Z).+"),  # "function" is OpenAI's, so refused.
    BeforeValidator(_with_type),
]


class ToolChoice(Envelope):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def translate(self) -> str | Body:
        if self.type == "tool":
            return {"name": self.name}
        return "required" if self.type == "any" else self.type


class Thinking(Envelope):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    display: str = "summarized"

    def unused(self) -> Iterator[str]:
        """Yield the names of the fields that the server ignores.

        `display` is ignored unless it is "summarized" or "omitted". When `display` is ignored, the
        client gets the full reasoning.
        """
        yield from super().unused()
        if self.display not in ("summarized", "omitted"):
            yield "display"


class Format(Envelope):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Envelope):
    effort: str | None = None
    format: Format | None = None


class CountRequest(Envelope):
    """The schema of a request to Anthropic's `count_tokens` route.

    These are the fields of a Messages request that determine the prompt.
    """

    REFUSED: ClassVar = dict.fromkeys(("container", "thread", "resumption"), NEEDS_STATE)
    NEUTRAL: ClassVar = {"resumption": {"type": "disabled"}}
    INERT: ClassVar = "model metadata cache_control service_tier speed inference_geo".split()

    messages: Items[Turn]
    system: Annotated[Items[TextBlock], text_as("text")] = Field(default_factory=list)
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # The deprecated form of output_config.format.

    @property
    def chooses_foreign_tool(self) -> bool:
        """Whether `tool_choice` requires a call to a tool that only Anthropic's servers can run."""
        foreign = [getattr(t, "name", None) for t in self.tools if isinstance(t, Foreign)]
        if self.tool_choice.type == "tool":
            return self.tool_choice.name in foreign
        return self.tool_choice.type == "any" and 0 < len(foreign) == len(self.tools)

    def translate(self, history: History) -> tuple[list[Message], Body]:
        for block in self.system:
            add_system(block, history)
        for turn in self.messages:
            turn.add_to(history)
        messages = history.finish()
        if all(message["role"] == "system" for message in messages):
            raise ArgumentError("messages must be a list of at least one message, with content.")
        tools = [tool for tool in self.tools if isinstance(tool, CustomTool)]
        require_distinct(tool.name for tool in tools)
        # A last message from the assistant is the beginning of its answer.
        is_begun = self.messages[-1].role == messages[-1]["role"] == "assistant"
        options: Body = {
            "tools": [tool.translate() for tool in tools],
            "tool_choice": None if self.chooses_foreign_tool else self.tool_choice.translate(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "thinking": self.thinking.type != "disabled",
            "continue_final_message": is_begun and "tool_calls" not in messages[-1],
        }
        if wanted := self.output_config.format or self.output_format:
            options["json_schema"] = wanted.schema_
        if effort := self.output_config.effort:
            options["chat_template_kwargs"] = {"reasoning_effort": effort}
        return messages, options


class MessageRequest(CountRequest, Sender):
    max_tokens: Count
    stop_sequences: Items[str] = Field(default_factory=list)
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    stream: bool = False
    metadata: Any = None

    @property
    def sender(self) -> list[Any]:
        user = self.metadata.get("user_id") if isinstance(self.metadata, dict) else None
        return [self.cache_salt, user or self.user, self.safety_identifier]


def read(body: Body, served: Served) -> Call:
    request, history = MessageRequest.read(body), History(served)
    messages, options = request.translate(history)
    options |= request.given("temperature", "top_p", "top_k")
    options["max_new_tokens"] = request.max_tokens
    if request.stop_sequences:
        options["stop"] = request.stop_sequences
    overruled = [*unenforced(options, served), *history.ignored]
    if request.chooses_foreign_tool:
        overruled.append("tool_choice")
    ignored = report_ignored(request, overruled)
    return Call([messages], options, request.stream, request, ignored, request.sender)


def count_tokens(body: Body, served: Served) -> Body:
    messages, options = CountRequest.read(body).translate(History(served))
    return {"input_tokens": len(prompt_ids(served, messages, options))}
