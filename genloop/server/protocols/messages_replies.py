"""Writes the replies of Anthropic's Messages API."""

import base64
import re
from collections.abc import Iterator

from genloop.results import Result
from genloop.server.interface import ApiError, Body, Call, Event, Served
from genloop.server.protocols.messages import MessageRequest
from genloop.server.protocols.messages_blocks import SIGNATURE
from genloop.server.protocols.writing import BlockWriter, Kind, as_chunk, ignored_fields, new_id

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
    def __init__(self, call: Call, served: Served) -> None:
        super().__init__()
        request: MessageRequest = call.fields
        self._shows_thoughts = request.thinking.display != "omitted"
        self._context_length = served.handle.model.context_length
        self._head = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": served.settings.name,
            **ignored_fields(call),
        }
        self._content: list[Body] = []  # The finished blocks.

    def whole(self, results: list[Result]) -> Body:
        (result,) = results
        list(self.events(0, as_chunk(result)))
        reply = self._head | {"content": self._content, "usage": _usage(result)}
        return reply | self._why_stopped(result)

    def opening(self, prompt_tokens: list[int]) -> list[Event]:
        """Return the `message_start` event, which opens a streamed reply.

        The number of cached tokens is sent later, in the `message_delta` event.
        """
        usage = {"input_tokens": prompt_tokens[0], "output_tokens": 0}
        begun: Body = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [_event("message_start", message=self._head | begun)]

    def heartbeat(self) -> list[Event]:
        return [_event("ping")]

    def closing(self, results: list[Result]) -> list[Event]:
        (result,) = results
        delta = _event("message_delta", delta=self._why_stopped(result), usage=_usage(result))
        return [delta, _event("message_stop")]

    def failure(self, error: ApiError) -> list[Event]:
        return [Event(anthropic_error(error), "error")]

    def _opened(self, kind: Kind) -> Iterator[Event]:
        empty = self._block(kind, "", signature="", arguments={})
        yield _event("content_block_start", index=len(self._content), content_block=empty)

    def _extended(self, kind: Kind, piece: str) -> Iterator[Event]:
        if kind == "text":
            yield self._delta("text_delta", text=piece)
        elif kind == "call":
            yield self._delta("input_json_delta", partial_json=piece)
        elif self._shows_thoughts:
            yield self._delta("thinking_delta", thinking=piece)

    def _closed(self, kind: Kind, text: str, is_cut: bool) -> Iterator[Event]:
        signature = SIGNATURE
        if kind == "reasoning":
            if not self._shows_thoughts:
                text, signature = "", SIGNATURE + base64.b64encode(text.encode()).decode()
            yield self._delta("signature_delta", signature=signature)
        yield _event("content_block_stop", index=len(self._content))
        arguments = self._call.arguments if kind == "call" else {}
        self._content.append(self._block(kind, text, signature, arguments))

    def _block(self, kind: Kind, text: str, signature: str, arguments: Body) -> Body:
        if kind == "call":
            call = self._call
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
        if kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": signature}
        return {"type": "text", "text": text}

    def _delta(self, kind: str, **fields: str) -> Event:
        delta = {"type": kind, **fields}
        return _event("content_block_delta", index=len(self._content), delta=delta)

    def _why_stopped(self, result: Result) -> Body:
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
        fault["message"] = _too_long(str(error))
    if error.param == "thread":
        # The client's tool runner asks for a thread by default. This code makes it go on without.
        fault["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fault, "request_id": None}


def _too_long(cause: str) -> str:
    """Reword a context-length error to match Anthropic's "prompt is too long" message.

    Agents parse that message to learn that they must shorten their history.
    """
    counts = re.search(r"makes (\d+) tokens and \D+(\d+)", cause.replace(",", ""))
    sizes = f" {counts[1]} tokens > {counts[2]} maximum." if counts else ""
    return f"prompt is too long:{sizes} {cause}"


def _event(kind: str, **fields: object) -> Event:
    return Event({"type": kind, **fields}, kind)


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
