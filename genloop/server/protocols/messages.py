"""Anthropic's Messages API: the requests."""

import base64
import json
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from genloop.server.interface import Served
from genloop.server.protocol import Body, Call
from genloop.server.protocols.envelope import (
    NEEDS_STATE,
    NOT_SUPPORTED,
    Count,
    Envelope,
    Items,
    Part,
    report_ignored,
    text_as,
)
from genloop.server.protocols.translating import (
    History,
    image_part,
    prompt_ids,
    require_distinct,
    text_part,
    unenforced,
)
from genloop.text.template import Message
from genloop_models.errors import ArgumentError

# Clients drop a thought with no signature. One that is not shown follows this mark, in base 64.
SIGNATURE = "genloop:"


class TextBlock(Part):
    type: Literal["text"]
    text: str

    def parts(self) -> list[Body]:
        return [text_part(self.text)]


class ImageSource(Part):
    REFUSED: ClassVar = {"file_id": NEEDS_STATE}

    type: Literal["base64", "url"]
    media_type: str = "image/png"
    data: str = ""
    url: str = ""


class ImageBlock(Part):
    type: Literal["image"]
    source: ImageSource

    def parts(self) -> list[Body]:
        source = self.source
        inline = f"data:{source.media_type};base64,{source.data}"
        return [image_part(source.url if source.type == "url" else inline)]


class TextSource(Part):
    REFUSED: ClassVar = {"file_id": NEEDS_STATE}

    type: Literal["text"]
    data: str


class Citations(Part):
    enabled: Literal[False] = False


class DocumentBlock(Part):
    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""
    citations: Citations = Citations()

    def parts(self) -> list[Body]:
        return [text_part(text) for text in (self.title, self.context, self.source.data) if text]


class ThinkingBlock(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    def thought(self) -> str:
        """Empty for one that only another server can read."""
        if not self.thinking and self.signature.startswith(SIGNATURE):
            with suppress(ValueError):
                return base64.b64decode(self.signature.removeprefix(SIGNATURE)).decode()
        return self.thinking


class ToolUseBlock(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        Items[Annotated[TextBlock | ImageBlock | DocumentBlock, Field(discriminator="type")]],
        text_as("text"),
    ] = Field(default_factory=list)
    is_error: bool = False

    def parts(self) -> list[Body]:
        parts = [part for block in self.content for part in block.parts()]
        return [text_part("Error:"), *parts] if self.is_error else parts


Block = TextBlock | ImageBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock


class Turn(Part):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Annotated[Block, Field(discriminator="type")]], text_as("text")]

    def add_to(self, history: History) -> None:
        # Results come first, since they must follow their calls.
        for block in self.content:
            if isinstance(block, ToolResultBlock):
                history.add_result(block.tool_use_id, block.parts())
        for block in self.content:
            if isinstance(block, ToolUseBlock):
                history.add_call(block.id, block.name, block.input)
            elif isinstance(block, ThinkingBlock):
                if thought := block.thought():
                    history.add_reasoning(thought)
            elif not isinstance(block, ToolResultBlock):
                history.add(self.role, block.parts())


class CustomTool(Part):
    type: Literal["custom"]
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] | None = None
    strict: bool | None = None

    def translate(self) -> Body:
        tool = self.model_dump(exclude={"type", "input_examples"}, exclude_none=True)
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            tool["description"] = f"{self.description or ''} Example inputs: {examples}".lstrip()
        return tool


def _with_type(tool: Any) -> Any:
    return tool | {"type": tool.get("type") or "custom"} if isinstance(tool, dict) else tool


Tool = Annotated[CustomTool, Field(discriminator="type"), BeforeValidator(_with_type)]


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
    display: Literal["summarized", "omitted"] = "summarized"


class Format(Envelope):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Envelope):
    effort: str | None = None
    format: Format | None = None


class CountRequest(Envelope):
    """The fields that make the prompt."""

    REFUSED: ClassVar = {
        **dict.fromkeys(("container", "thread", "resumption"), NEEDS_STATE),
        "mcp_servers": NOT_SUPPORTED,
    }
    INERT: ClassVar = "model metadata cache_control service_tier speed inference_geo".split()

    messages: Items[Turn]
    system: Annotated[Items[TextBlock], text_as("text")] = Field(default_factory=list)
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # The earlier place of output_config.format.

    def translate(self) -> tuple[list[Message], Body]:
        history = History()
        if system := [text_part(block.text) for block in self.system if block.text]:
            history.add("system", system)
        for turn in self.messages:
            turn.add_to(history)
        messages = history.finish()
        if all(message["role"] == "system" for message in messages):
            raise ArgumentError("messages must be a list of at least one message, with content.")
        require_distinct([tool.name for tool in self.tools])
        options: Body = {
            "tools": [tool.translate() for tool in self.tools],
            "tool_choice": self.tool_choice.translate(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "thinking": self.thinking.type != "disabled",
            # A last message from the assistant is the beginning of its answer.
            "continue_final_message": messages[-1]["role"] == "assistant",
        }
        if wanted := self.output_config.format or self.output_format:
            options["json_schema"] = wanted.schema_
        if effort := self.output_config.effort:
            options["chat_template_kwargs"] = {"reasoning_effort": effort}
        return messages, options


class MessageRequest(CountRequest):
    max_tokens: Count
    stop_sequences: Items[str] = Field(default_factory=list)
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    stream: bool = False


def read(body: Body, served: Served) -> Call:
    request = MessageRequest.read(body)
    messages, options = request.translate()
    options |= request.given("temperature", "top_p", "top_k")
    options["max_new_tokens"] = request.max_tokens
    if request.stop_sequences:
        options["stop"] = request.stop_sequences
    ignored = report_ignored(request, unenforced(options, served))
    return Call([messages], options, request.stream, request, ignored)


def count_tokens(body: Body, served: Served) -> Body:
    return {"input_tokens": len(prompt_ids(served, *CountRequest.read(body).translate()))}
