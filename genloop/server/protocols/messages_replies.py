"""Writes the replies of Anthropic's Messages API."""

import base64
import re
from collections.abc import Iterator

from genloop.results import Result
from genloop.server.interface import ApiError, Body, ParsedRequest, ServedModel, ServerSentEvent
from genloop.server.protocols.messages import MessageRequest
from genloop.server.protocols.messages_blocks import SIGNATURE_PREFIX
from genloop.server.protocols.writing import (
    BlockKind,
    BlockWriter,
    as_chunk,
    ignored_fields_entry,
    new_id,
)

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class MessageWriter(BlockWriter):
    def __init__(self, parsed: ParsedRequest, served: ServedModel) -> None:
        super().__init__()
        request: MessageRequest = parsed.request
        self._shows_reasoning = request.thinking.display != "omitted"
        self._context_length = served.handle.model.context_length
        self._common_fields = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": served.settings.name,
            **ignored_fields_entry(parsed),
        }
        self._content: list[Body] = []  # The finished blocks.

    def full_body(self, results: list[Result]) -> Body:
        (result,) = results
        list(self.chunk_events(0, as_chunk(result)))
        reply = self._common_fields | {"content": self._content, "usage": _usage(result)}
        return reply | self._stop_fields(result)

    def start_events(self, prompt_lengths: list[int]) -> list[ServerSentEvent]:
        """Return the `message_start` event, which opens a streamed reply.

        Its `input_tokens` counts the whole prompt. The `message_delta` event at the end of the
        reply splits that count into cached and uncached tokens.
        """
        usage = {"input_tokens": prompt_lengths[0], "output_tokens": 0}
        begun: Body = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [_event("message_start", message=self._common_fields | begun)]

    def heartbeat_events(self) -> list[ServerSentEvent]:
        return [_event("ping")]

    def end_events(self, results: list[Result]) -> list[ServerSentEvent]:
        (result,) = results
        delta = _event("message_delta", delta=self._stop_fields(result), usage=_usage(result))
        return [delta, _event("message_stop")]

    def error_events(self, error: ApiError) -> list[ServerSentEvent]:
        return [ServerSentEvent(anthropic_error(error), "error")]

    def _block_start_events(self, kind: BlockKind) -> Iterator[ServerSentEvent]:
        empty = self._block(kind, "", signature="", arguments={})
        yield _event("content_block_start", index=len(self._content), content_block=empty)

    def _block_delta_events(self, kind: BlockKind, piece: str) -> Iterator[ServerSentEvent]:
        if kind == "text":
            yield self._delta("text_delta", text=piece)
        elif kind == "call":
            yield self._delta("input_json_delta", partial_json=piece)
        elif self._shows_reasoning:
            yield self._delta("thinking_delta", thinking=piece)

    def _block_end_events(
        self, kind: BlockKind, text: str, is_truncated: bool
    ) -> Iterator[ServerSentEvent]:
        signature = SIGNATURE_PREFIX
        if kind == "reasoning":
            if not self._shows_reasoning:
                text, signature = "", SIGNATURE_PREFIX + base64.b64encode(text.encode()).decode()
            yield self._delta("signature_delta", signature=signature)
        yield _event("content_block_stop", index=len(self._content))
        arguments = self._call.arguments if kind == "call" else {}
        self._content.append(self._block(kind, text, signature, arguments))

    def _block(self, kind: BlockKind, text: str, signature: str, arguments: Body) -> Body:
        if kind == "call":
            call = self._call
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
        if kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": signature}
        return {"type": "text", "text": text}

    def _delta(self, kind: str, **fields: str) -> ServerSentEvent:
        delta = {"type": kind, **fields}
        return _event("content_block_delta", index=len(self._content), delta=delta)

    def _stop_fields(self, result: Result) -> Body:
        if result.finish_reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if result.finish_reason == "stop":
            reason = "stop_sequence" if result.stop_string else "end_turn"
        elif result.usage.prompt_tokens + result.usage.generated_tokens >= self._context_length:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": result.stop_string}


def anthropic_error(error: ApiError) -> Body:
    """Return the body of an error response in Anthropic's format."""
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    fault: Body = {"type": kind, "message": str(error)}
    if error.code == "context_length_exceeded":
        fault["message"] = _too_long_message(str(error))
    if error.param == "thread":
        # The client's tool runner asks for a thread by default. This code makes it go on without.
        fault["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fault, "request_id": None}


def _too_long_message(message: str) -> str:
    """Reword a context-length error to match Anthropic's "prompt is too long" message.

    Agents parse that message to learn that they must shorten their history.
    """
    counts = re.search(r"makes (\d+) tokens and \D+(\d+)", message.replace(",", ""))
    sizes = f" {counts[1]} tokens > {counts[2]} maximum." if counts else ""
    return f"prompt is too long:{sizes} {message}"


def _event(kind: str, **fields: object) -> ServerSentEvent:
    return ServerSentEvent({"type": kind, **fields}, kind)


def _usage(result: Result) -> Body:
    """Return token counts in Anthropic's form, where `input_tokens` leaves out cached tokens."""
    usage = result.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
