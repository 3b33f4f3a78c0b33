"""The schemas of the turns and content blocks in a request to Anthropic's Messages API."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from genloop.server.interface import Body
from genloop.server.protocols.envelope import (
    NEEDS_STATE,
    FailFastList,
    RequestPart,
    VendorOnly,
    accept_string_as,
    or_vendor_only,
)
from genloop.server.protocols.translating import (
    HistoryBuilder,
    image_part,
    omission_note,
    text_part,
)

# Clients drop a thinking block that has no signature. Reasoning that is not displayed goes in the
# signature, in base64 after this prefix, so that the client still sends the reasoning back.
SIGNATURE_PREFIX = "genloop:"

# Claude Code begins its system prompt with this line, which is for Anthropic's servers. It differs
# in every request, so the prefix cache could reuse nothing after it.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")
# The types of the blocks that call Anthropic's own tools, hold their results, or steer its models.
_VENDOR_TYPES = (
    r".+_tool_(use|result)|mcp_.+|tool_(addition|removal)|browser_state|container_upload|fallback"
)


class TextBlock(RequestPart):
    type: Literal["text"]
    text: str

    def parts(self) -> list[Body]:
        return [text_part(self.text)]


class ImageSource(RequestPart):
    REFUSED: ClassVar = {"file_id": NEEDS_STATE}

    type: Literal["base64", "url"]
    media_type: str = "image/png"
    data: str = ""
    url: str = ""


class ImageBlock(RequestPart):
    type: Literal["image"]
    source: ImageSource

    def parts(self) -> list[Body]:
        source = self.source
        inline = f"data:{source.media_type};base64,{source.data}"
        return [image_part(source.url if source.type == "url" else inline)]


class DocumentSource(RequestPart):
    """A document's content: plain text, content blocks, or a PDF that is inline or at a URL."""

    REFUSED: ClassVar = {"file_id": NEEDS_STATE}
    INERT: ClassVar = {"media_type"}

    type: Literal["text", "content", "base64", "url"]
    data: str = ""
    content: Annotated[
        FailFastList[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]],
        accept_string_as("text"),
    ] = Field(default_factory=list)

    @property
    def is_pdf(self) -> bool:
        return self.type in ("base64", "url")

    def parts(self) -> list[Body]:
        if self.is_pdf:
            return [omission_note("A PDF")]
        return _text_parts(self.data) + [part for block in self.content for part in block.parts()]


class _Citable(RequestPart):
    INERT: ClassVar = {"cache_control"}
    NEUTRAL: ClassVar = {"citations": {"enabled": False}}

    title: str = ""


class DocumentBlock(_Citable):
    type: Literal["document"]
    source: DocumentSource
    context: str = ""

    def parts(self) -> list[Body]:
        return _text_parts(self.title, self.context) + self.source.parts()

    def ignored_fields(self) -> Iterator[str]:
        yield from [self.type] if self.source.is_pdf else super().ignored_fields()


class SearchResultBlock(_Citable):
    type: Literal["search_result"]
    source: str
    content: FailFastList[TextBlock]

    def parts(self) -> list[Body]:
        return _text_parts(self.title, self.source, *(block.text for block in self.content))


class ToolReferenceBlock(RequestPart):
    """A content block that names a tool found by Anthropic's tool search.

    The block becomes the text "You can call the tool <name>." The tool's definition is not
    repeated, since genloop already puts every tool's definition in the prompt.
    """

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> list[Body]:
        return _text_parts(f"You can call the tool {self.tool_name}.")


class CompactionBlock(RequestPart):
    """A content block with a summary that replaces the conversation's earlier turns."""

    type: Literal["compaction"]
    content: str = ""

    def parts(self) -> list[Body]:
        return _text_parts(self.content)


class ThinkingBlock(RequestPart):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    def reasoning_text(self) -> str:
        """Return the block's reasoning, or "" if another server encrypted the reasoning."""
        if not self.thinking and self.signature.startswith(SIGNATURE_PREFIX):
            with suppress(ValueError):
                return base64.b64decode(self.signature.removeprefix(SIGNATURE_PREFIX)).decode()
        return self.thinking


class ToolUseBlock(RequestPart):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


_InputBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock
_ToolOutput = _InputBlock | ToolReferenceBlock


class ToolResultBlock(RequestPart):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        FailFastList[
            Annotated[_ToolOutput | VendorOnly, or_vendor_only(_ToolOutput, _VENDOR_TYPES)]
        ],
        accept_string_as("text"),
    ] = Field(default_factory=list)
    is_error: bool = False

    def parts(self) -> list[Body]:
        own = (block for block in self.content if not isinstance(block, VendorOnly))
        parts = [part for block in own for part in block.parts()]
        return [text_part("Error:"), *parts] if self.is_error else parts


_Block = _InputBlock | CompactionBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock


class Turn(RequestPart):
    NEUTRAL: ClassVar = {"clear_at": "never"}

    role: Literal["user", "assistant", "system"]
    content: Annotated[
        FailFastList[Annotated[_Block | VendorOnly, or_vendor_only(_Block, _VENDOR_TYPES)]],
        accept_string_as("text"),
    ] = Field(default_factory=list)

    def add_to(self, history: HistoryBuilder) -> None:
        # Tool results come first, since they must directly follow the previous turn's calls.
        for block in self.content:
            if isinstance(block, ToolResultBlock):
                history.add_result(block.tool_use_id, block.parts())
        for block in self.content:
            if isinstance(block, ToolUseBlock):
                history.add_call(block.id, block.name, block.input)
            elif isinstance(block, ThinkingBlock):
                if thought := block.reasoning_text():
                    history.add_reasoning(thought)
            elif isinstance(block, TextBlock) and self.role == "system":
                add_system(block, history)
            elif not isinstance(block, ToolResultBlock | VendorOnly):
                history.add(self.role, block.parts())


def add_system(block: TextBlock, history: HistoryBuilder) -> None:
    if text := _BILLING_LINE.sub("", block.text):
        history.add("system", [text_part(text)])


def _text_parts(*texts: str) -> list[Body]:
    return [text_part(text) for text in texts if text]
