"""OpenAI's Responses API, without stored state: the requests."""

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
    refusal,
    report_ignored,
    text_as,
)
from genloop.server.protocols.formats import ANY_OBJECT
from genloop.server.protocols.logprobs import Alternatives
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


class TextPart(Part):
    type: Literal["input_text", "output_text"]
    text: str

    def translate(self) -> Body:
        return text_part(self.text)


class RefusalPart(Part):
    type: Literal["refusal"]
    refusal: str

    def translate(self) -> Body:
        return text_part(self.refusal)


class ImagePart(Part):
    REFUSED: ClassVar = {"file_id": NEEDS_STATE}

    type: Literal["input_image"]
    image_url: str

    def translate(self) -> Body:
        return image_part(self.image_url)


class AudioPart(Part):
    type: Literal["input_audio"]
    input_audio: Body

    def translate(self) -> Body:
        return {"type": "input_audio", "input_audio": self.input_audio}


Content = Annotated[
    Items[Annotated[TextPart | RefusalPart | ImagePart | AudioPart, Field(discriminator="type")]],
    text_as("input_text"),
]


class MessageItem(Part):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def add_to(self, history: History) -> None:
        role = "system" if self.role == "developer" else self.role
        history.add(role, [part.translate() for part in self.content])


class Thought(Part):
    text: str


class ReasoningItem(Part):
    type: Literal["reasoning"]
    content: Items[Thought] = Field(default_factory=list)
    summary: Items[Thought] = Field(default_factory=list)

    def add_to(self, history: History) -> None:
        for thought in self.content or self.summary:
            history.add_reasoning(thought.text)


class CallItem(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def add_to(self, history: History) -> None:
        history.add_call(self.call_id, self.name, self.arguments)


class ResultItem(Part):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: Content

    def add_to(self, history: History) -> None:
        history.add_result(self.call_id, [part.translate() for part in self.output])


def _with_type(item: Any) -> Any:
    """A message may leave out its type, and so may a reference to a stored item."""
    if not isinstance(item, dict):
        return item
    is_bare_id = "id" in item and "role" not in item
    kind = item.get("type") or ("item_reference" if is_bare_id else "message")
    if kind in ("item_reference", "compaction"):
        raise refusal(kind, NEEDS_STATE)
    return item | {"type": kind}


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


class FunctionTool(Part):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Format(Envelope):
    INERT: ClassVar = {"description"}

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextSettings(Envelope):
    NEUTRAL: ClassVar = {"verbosity": "medium"}

    format: Format = Format()


class ReasoningSettings(Envelope):
    NEUTRAL: ClassVar = {"context": "auto", "mode": "standard"}

    effort: str | None = None
    summary: str | None = None


class ResponseRequest(Envelope):
    REFUSED: ClassVar = {
        **dict.fromkeys(
            ("previous_response_id", "conversation", "background", "prompt"), NEEDS_STATE
        ),
        "moderation": NOT_SUPPORTED,
    }
    # max_tool_calls is a limit on OpenAI's hosted tools alone.
    INERT: ClassVar = """model user safety_identifier service_tier stream_options max_tool_calls
        prompt_cache_key prompt_cache_options prompt_cache_retention""".split()
    NEUTRAL: ClassVar = {"store": False, "truncation": "disabled"}

    input: Annotated[Items[Item], BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str | None = None
    tools: Items[Annotated[FunctionTool, Field(discriminator="type")]] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    max_output_tokens: Count | None = None
    temperature: Any = None
    top_p: Any = None
    top_logprobs: Alternatives = 0
    include: Items[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict, max_length=64)
    stream: bool = False

    def messages(self) -> list[Message]:
        history = History()
        if self.instructions:
            history.add("system", [text_part(self.instructions)])
        for item in self.input:
            item.add_to(history)
        if not (messages := history.finish()):
            raise ArgumentError("input must be text, or a list of at least one message.")
        return messages

    def options(self) -> Body:
        options = self.given("temperature", "top_p", "parallel_tool_calls") | self._tool_options()
        if self.max_output_tokens is not None:
            options["max_new_tokens"] = self.max_output_tokens
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            options["logprobs"] = self.top_logprobs
        effort = self.reasoning.effort
        if effort or self.reasoning.summary:
            options["thinking"] = effort != "none"
        if effort and effort != "none":
            options["chat_template_kwargs"] = {"reasoning_effort": effort}
        wanted = self.text.format
        if wanted.type == "json_object":
            options["json_schema"] = ANY_OBJECT
        elif wanted.type == "json_schema":
            if wanted.schema_ is None:
                raise ArgumentError("text.format.schema is required.")
            options["json_schema"] = wanted.schema_
        return options

    def _tool_options(self) -> Body:
        match self.tool_choice:
            case "auto" | "none" | "required" | {"type": "function" | "allowed_tools"}:
                require_distinct([tool.name for tool in self.tools])
                tools = [t.model_dump(exclude={"type"}, exclude_none=True) for t in self.tools]
                return {"tools": tools, "tool_choice": self.tool_choice}
        raise ArgumentError(
            "tool_choice must be auto, none, required, a function or allowed_tools, not "
            f"{self.tool_choice!r:.60}."
        )


def read(body: Body, served: Served) -> Call:
    request = ResponseRequest.read(body)
    messages, options = request.messages(), request.options()
    ignored = report_ignored(request, unenforced(options, served))
    return Call([messages], options, request.stream, request, ignored)


def count_tokens(body: Body, served: Served) -> Body:
    request = ResponseRequest.read(body)
    ids = prompt_ids(served, request.messages(), request.options())
    return {"object": "response.input_tokens", "input_tokens": len(ids)}
