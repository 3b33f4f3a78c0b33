"""The schemas of the input items and content parts in a request to OpenAI's Responses API."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from genloop.server.interface import Body
from genloop.server.protocols.envelope import (
    NEEDS_STATE,
    FailFastList,
    RequestPart,
    VendorOnly,
    accept_string_as,
    or_vendor_only,
    unsupported_error,
)
from genloop.server.protocols.openai_tools import OpenAiTool, custom_arguments, full_name
from genloop.server.protocols.translating import (
    HistoryBuilder,
    decode_text_file,
    file_part,
    image_part,
    omission_note,
    text_part,
)

# The calls and results of OpenAI's own tools, and the items that steer its own models.
_VENDOR_ITEM_TYPES = (
    r"(?!function_|custom_tool_).+_(call|output)|mcp_.+|program"
    r"|compaction_trigger|configuration_update|current_time_reminder|reasoning_deadline"
)


class TextPart(RequestPart):
    type: Literal["input_text", "output_text"]
    text: str

    def translate(self) -> Body:
        return text_part(self.text)


class RefusalPart(RequestPart):
    type: Literal["refusal"]
    refusal: str

    def translate(self) -> Body:
        return text_part(self.refusal)


class _StorablePart(RequestPart):
    REFUSED: ClassVar = {"file_id": NEEDS_STATE}
    NEUTRAL: ClassVar = {"detail": "auto"}


class ImagePart(_StorablePart):
    type: Literal["input_image"]
    image_url: str

    def translate(self) -> Body:
        return image_part(self.image_url)


class AudioPart(_StorablePart):
    type: Literal["input_audio"]
    input_audio: Body | None = None
    audio_url: str = ""
    format: Body = Field(default_factory=dict)

    def translate(self) -> Body:
        if self._is_raw_pcm():  # It has no header to give its format.
            return omission_note("A clip")
        if self.audio_url:
            return {"type": "audio_url", "audio_url": {"url": self.audio_url}}
        return {"type": "input_audio", "input_audio": self.input_audio}

    def ignored_fields(self) -> Iterator[str]:
        yield from ["audio_url"] if self._is_raw_pcm() else super().ignored_fields()

    def _is_raw_pcm(self) -> bool:
        return self.format.get("type") == "audio/pcm"


class FilePart(_StorablePart):
    type: Literal["input_file"]
    filename: str = ""
    file_data: str = ""

    def translate(self) -> Body:
        return file_part(self.filename, decode_text_file(self.file_data))

    def ignored_fields(self) -> Iterator[str]:
        is_unreadable = decode_text_file(self.file_data) is None
        yield from [self.type] if is_unreadable else super().ignored_fields()


class VideoPart(_StorablePart):
    type: Literal["input_video_reference"]

    def translate(self) -> Body:
        return omission_note("A video")

    def ignored_fields(self) -> Iterator[str]:
        yield self.type


_ContentPart = TextPart | RefusalPart | ImagePart | AudioPart | FilePart | VideoPart
Content = Annotated[
    FailFastList[Annotated[_ContentPart, Field(discriminator="type")]],
    accept_string_as("input_text"),
]


class MessageItem(RequestPart):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def add_to(self, history: HistoryBuilder) -> None:
        role = "system" if self.role == "developer" else self.role
        history.add(role, [part.translate() for part in self.content])


class ReasoningPart(RequestPart):
    type: str = ""
    text: str


class ReasoningItem(RequestPart):
    type: Literal["reasoning"]
    content: FailFastList[ReasoningPart] = Field(default_factory=list)
    summary: FailFastList[ReasoningPart] = Field(default_factory=list)

    def add_to(self, history: HistoryBuilder) -> None:
        for thought in self.content or self.summary:
            history.add_reasoning(thought.text)


class _ToolCallItem(RequestPart):
    NEUTRAL: ClassVar = {"async": False}

    call_id: str
    name: str
    namespace: str = ""


class FunctionCallItem(_ToolCallItem):
    type: Literal["function_call"]
    arguments: str

    def add_to(self, history: HistoryBuilder) -> None:
        history.add_call(self.call_id, full_name(self.namespace, self.name), self.arguments)


class CustomCallItem(_ToolCallItem):
    type: Literal["custom_tool_call"]
    input: str

    def add_to(self, history: HistoryBuilder) -> None:
        name = full_name(self.namespace, self.name)
        history.add_call(self.call_id, name, custom_arguments(self.input))


class ToolResultItem(RequestPart):
    INERT: ClassVar = {*RequestPart.INERT, "name", "namespace"}  # The matching call has these.

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Content

    def add_to(self, history: HistoryBuilder) -> None:
        history.add_result(self.call_id, [part.translate() for part in self.output])


class AdditionalToolsItem(RequestPart):
    """An input item that declares more tools partway through a conversation.

    These tools are added to the request's top-level `tools`.
    """

    INERT: ClassVar = {*RequestPart.INERT, "role", "call_id", "execution"}

    type: Literal["additional_tools", "tool_search_output"]
    tools: FailFastList[OpenAiTool]


def _with_default_type(item: Any) -> Any:
    """Return a Responses API input item with its "type" filled in.

    Raise an error if the item refers to stored state, since this server stores nothing.
    """
    if not isinstance(item, dict):
        return item
    is_bare_id = "id" in item and "role" not in item
    kind = item.get("type") or ("item_reference" if is_bare_id else "message")
    if kind in ("item_reference", "compaction"):
        raise unsupported_error(kind, NEEDS_STATE)
    return item | {"type": kind}


_SupportedItem = (
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | ToolResultItem
    | AdditionalToolsItem
)
InputItem = Annotated[
    _SupportedItem | VendorOnly,
    or_vendor_only(_SupportedItem, f"(?!tool_search_output)(?:{_VENDOR_ITEM_TYPES})"),
    BeforeValidator(_with_default_type),
]
