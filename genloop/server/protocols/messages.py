"""Parses requests to Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from genloop.server.interface import Body, ParsedRequest, ServedModel
from genloop.server.protocols.envelope import (
    NEEDS_STATE,
    ClientFields,
    Count,
    FailFastList,
    RequestFields,
    RequestPart,
    VendorOnly,
    accept_string_as,
    or_vendor_only,
    report_ignored,
)
from genloop.server.protocols.messages_blocks import TextBlock, Turn, add_system
from genloop.server.protocols.translating import (
    HistoryBuilder,
    require_unique_tool_names,
    tokenize_prompt,
    unenforced_strict_fields,
)
from genloop.text.messages import Message
from genloop_models.errors import ArgumentError


class ClientTool(RequestPart):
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


def _with_default_type(tool: Any) -> Any:
    return tool | {"type": tool.get("type") or "custom"} if isinstance(tool, dict) else tool


AnthropicTool = Annotated[
    ClientTool | VendorOnly,
    or_vendor_only(ClientTool, r"(?!(custom|function)\Z).+"),  # "function" is OpenAI's, so refused.
    BeforeValidator(_with_default_type),
]


class ToolChoice(RequestFields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def translate(self) -> str | Body:
        if self.type == "tool":
            return {"name": self.name}
        return "required" if self.type == "any" else self.type


class ThinkingConfig(RequestFields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    display: str = "summarized"

    def ignored_fields(self) -> Iterator[str]:
        """Yield the names of the ignored fields, including `display` if its value is unknown.

        `display` says whether the client sees the reasoning. An unknown value shows the reasoning.
        """
        yield from super().ignored_fields()
        if self.display not in ("summarized", "omitted"):
            yield "display"


class JsonOutputFormat(RequestFields):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(RequestFields):
    effort: str | None = None
    format: JsonOutputFormat | None = None


class CountTokensRequest(RequestFields):
    """The schema of a request to Anthropic's `count_tokens` route.

    These are the fields of a Messages request that determine the prompt.
    """

    REFUSED: ClassVar = dict.fromkeys(("container", "thread", "resumption"), NEEDS_STATE)
    NEUTRAL: ClassVar = {"resumption": {"type": "disabled"}}
    INERT: ClassVar = "model metadata cache_control service_tier speed inference_geo".split()

    messages: FailFastList[Turn]
    system: Annotated[FailFastList[TextBlock], accept_string_as("text")] = Field(
        default_factory=list
    )
    tools: FailFastList[AnthropicTool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig = ThinkingConfig()
    output_config: OutputConfig = OutputConfig()
    output_format: JsonOutputFormat | None = None  # The deprecated form of output_config.format.

    @property
    def forces_vendor_tool(self) -> bool:
        """Whether `tool_choice` requires a call to a tool that only Anthropic's servers can run."""
        names = [getattr(t, "name", None) for t in self.tools if isinstance(t, VendorOnly)]
        if self.tool_choice.type == "tool":
            return self.tool_choice.name in names
        return self.tool_choice.type == "any" and 0 < len(names) == len(self.tools)

    def translate(self, history: HistoryBuilder) -> tuple[list[Message], Body]:
        for block in self.system:
            add_system(block, history)
        for turn in self.messages:
            turn.add_to(history)
        messages = history.finish()
        if all(message["role"] == "system" for message in messages):
            raise ArgumentError("messages must be a list of at least one message, with content.")
        tools = [tool for tool in self.tools if isinstance(tool, ClientTool)]
        require_unique_tool_names(tool.name for tool in tools)
        # A last message from the assistant is the start of the reply, and the model continues it.
        is_begun = self.messages[-1].role == messages[-1]["role"] == "assistant"
        options: Body = {
            "tools": [tool.translate() for tool in tools],
            "tool_choice": None if self.forces_vendor_tool else self.tool_choice.translate(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "thinking": self.thinking.type != "disabled",
            "continue_final_message": is_begun and "tool_calls" not in messages[-1],
        }
        if wanted := self.output_config.format or self.output_format:
            options["json_schema"] = wanted.schema_
        if effort := self.output_config.effort:
            options["chat_template_kwargs"] = {"reasoning_effort": effort}
        return messages, options


class MessageRequest(CountTokensRequest, ClientFields):
    max_tokens: Count
    stop_sequences: FailFastList[str] = Field(default_factory=list)
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    stream: bool = False
    metadata: Any = None

    @property
    def client_identity(self) -> list[Any]:
        user = self.metadata.get("user_id") if isinstance(self.metadata, dict) else None
        return [self.cache_salt, user or self.user, self.safety_identifier]


def parse_request(body: Body, served: ServedModel) -> ParsedRequest:
    request, history = MessageRequest.from_body(body), HistoryBuilder(served)
    messages, options = request.translate(history)
    options |= request.explicit_fields("temperature", "top_p", "top_k")
    options["max_new_tokens"] = request.max_tokens
    if request.stop_sequences:
        options["stop"] = request.stop_sequences
    unapplied = [*unenforced_strict_fields(options, served), *history.ignored_fields]
    if request.forces_vendor_tool:
        unapplied.append("tool_choice")
    ignored = report_ignored(request, unapplied)
    return ParsedRequest(
        [messages], options, request.stream, request, ignored, request.client_identity
    )


def count_tokens(body: Body, served: ServedModel) -> Body:
    messages, options = CountTokensRequest.from_body(body).translate(HistoryBuilder(served))
    return {"input_tokens": len(tokenize_prompt(served, messages, options))}
