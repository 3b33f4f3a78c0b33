"""Helpers that every protocol uses to write its replies."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Literal

from genloop.results import Chunk, Result, ToolCall
from genloop.server.interface import Body, ParsedRequest, ServerSentEvent

BlockKind = Literal["reasoning", "text", "call"]


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def ignored_fields_entry(parsed: ParsedRequest) -> Body:
    return {"ignored_fields": parsed.ignored_fields} if parsed.ignored_fields else {}


def as_chunk(result: Result) -> Chunk:
    """Convert a whole result to one chunk, so that the streaming code can format it."""
    return Chunk(
        result.text,
        result.reasoning,
        result.token_ids,
        result.tool_calls,
        result.logprobs,
        result.finish_reason,
        result.prompt_logprobs,
        result.stop_string,
    )


class BlockWriter(ABC):
    """The base class for writing a reply as a sequence of content blocks.

    A block is a run of reasoning, a run of text, or a tool call. One block is open at a time. A
    non-streaming reply is built by running the streaming code and discarding the events, so the two
    kinds of reply cannot differ.
    """

    _kind: BlockKind | None = None  # The kind of the open block, if one is open.
    _call: ToolCall  # The open block's tool call, if it is one.

    def __init__(self) -> None:
        self._pieces: list[str] = []

    def chunk_events(self, index: int, chunk: Chunk) -> Iterator[ServerSentEvent]:
        if chunk.reasoning:
            yield from self._add("reasoning", chunk.reasoning)
        if chunk.text:
            yield from self._add("text", chunk.text)
        for self._call in chunk.tool_calls:
            yield from self._add("call", self._call_text())
            yield from self._end_block(is_truncated=False)
        if chunk.finish_reason:
            yield from self._end_block(is_truncated=chunk.finish_reason == "length")

    def _call_text(self) -> str:
        return arguments_text(self._call)

    def _add(self, kind: BlockKind, piece: str) -> Iterator[ServerSentEvent]:
        if kind != self._kind:
            yield from self._end_block(is_truncated=False)
            self._kind, self._pieces = kind, []
            yield from self._block_start_events(kind)
        self._pieces.append(piece)
        yield from self._block_delta_events(kind, piece)

    def _end_block(self, is_truncated: bool) -> Iterator[ServerSentEvent]:
        kind, self._kind = self._kind, None
        if kind:
            yield from self._block_end_events(kind, "".join(self._pieces), is_truncated)

    @abstractmethod
    def _block_start_events(self, kind: BlockKind) -> Iterator[ServerSentEvent]: ...

    @abstractmethod
    def _block_delta_events(self, kind: BlockKind, piece: str) -> Iterator[ServerSentEvent]: ...

    @abstractmethod
    def _block_end_events(
        self, kind: BlockKind, text: str, is_truncated: bool
    ) -> Iterator[ServerSentEvent]:
        """Yield the streaming events that end a content block.

        `text` is the block's whole text, or a tool call's arguments. If `is_truncated`, a limit cut
        the block short, and the events may report the block as incomplete.
        """
