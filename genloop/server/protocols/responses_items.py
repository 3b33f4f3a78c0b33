"""The schemas of the input items and content parts in a request to OpenAI's Responses API."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from genloop.server.interface import Body
from genloop.server.protocols.envelope import (
    NEEDS_STATE,
    Foreign,
    Items,
    RequestPart,
    or_foreign,
    refusal,
    text_as,
)
from genloop.server.protocols.openai_tools import Tool, custom_arguments, full_name
from genloop.server.protocols.translating import (
    History,
    file_part,
    file_text,
    image_part,
    left_out,
    text_part,
)

# The calls and results of OpenAI's own tools, and the items that steer its own models.
_FOREIGN_ITEMS = (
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
        if self._is_raw():
            return left_out("A clip")
        if self.audio_url:
            return {"type": "audio_url", "audio_url": {"url": self.audio_url}}
        return {"type": "input_audio", "input_audio": self.input_audio}

    def unused(self) -> Iterator[str]:
        yield from ["audio_url"] if self._is_raw() else super().unused()

    def _is_raw(self) -> bool:
        """Return whether the audio clip is raw PCM, with no header to give its format."""
        return self.format.get("type") == "audio/pcm"


class FilePart(_StorablePart):
    type: Literal["input_file"]
    filename: str = ""
    file_data: str = ""

    def translate(self) -> Body:
        return file_part(self.filename, file_text(self.file_data))

    def unused(self) -> Iterator[str]:
        yield from [self.type] if file_text(self.file_data) is None else super().unused()


class VideoPart(_StorablePart):
    type: Literal["input_video_reference"]

    def translate(self) -> Body:
        return left_out("A video")

    def unused(self) -> Iterator[str]:
        yield self.type


_ContentPart = TextPart | RefusalPart | ImagePart | AudioPart | FilePart | VideoPart
Content = Annotated[
    Items[Annotated[_ContentPart, Field(discriminator="type")]], text_as("input_text")
]


class MessageItem(RequestPart):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def add_to(self, history: History) -> None:
        role = "system" if self.role == "developer" else self.role
        history.add(role, [part.translate() for part in self.content])


class Thought(RequestPart):
    type: str = ""
    text: str


class ReasoningItem(RequestPart):
    type: Literal["reasoning"]
    content: Items[Thought] = Field(default_factory=list)
    summary: Items[Thought] = Field(default_factory=list)

    def add_to(self, history: History) -> None:
        for thought in self.content or self.summary:
            history.add_reasoning(thought.text)


class _Call(RequestPart):
    NEUTRAL: ClassVar = {"async": False}

    call_id: str
    name: str
    namespace: str = ""


class CallItem(_Call):
    type: Literal["function_call"]
    arguments: str

    def add_to(self, history: History) -> None:
        history.add_call(self.call_id, full_name(self.namespace, self.name), self.arguments)


class CustomCallItem(_Call):
    type: Literal["custom_tool_call"]
    input: str

    def add_to(self, history: History) -> None:
        name = full_name(self.namespace, self.name)
        history.add_call(self.call_id, name, custom_arguments(self.input))


class ResultItem(RequestPart):
    INERT: ClassVar = {*RequestPart.INERT, "name", "namespace"}  # The matching call has these.

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Content

    def add_to(self, history: History) -> None:
        history.add_result(self.call_id, [part.translate() for part in self.output])


class ToolsItem(RequestPart):
    """An input item that declares more tools partway through a conversation.

    These tools are added to the request's top-level `tools`.
    """

    INERT: ClassVar = {*RequestPart.INERT, "role", "call_id", "execution"}

    type: Literal["additional_tools", "tool_search_output"]
    tools: Items[Tool]


def _with_type(item: Any) -> Any:
    """Return a Responses API input item with its "type" filled in.

    Raise an error if the item refers to stored state, since this server stores nothing.
    """
    if not isinstance(item, dict):
        return item
    is_bare_id = "id" in item and "role" not in item
    kind = item.get("type") or ("item_reference" if is_bare_id else "message")
    if kind in ("item_reference", "compaction"):
        raise refusal(kind, NEEDS_STATE)
    return item | {"type": kind}


_OwnItem = MessageItem | ReasoningItem | CallItem | CustomCallItem | ResultItem | ToolsItem
Item = Annotated[
    _OwnItem | Foreign,
    or_foreign(_OwnItem, f"(?!tool_search_output)(?:{_FOREIGN_ITEMS})"),
    BeforeValidator(_with_type),
]
