"""Writes the replies of OpenAI's Responses API."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from genloop.results import Chunk, Result, TokenLogprob
from genloop.server.interface import ApiError, Body, ParsedRequest, ServedModel, ServerSentEvent
from genloop.server.protocols.envelope import VendorOnly
from genloop.server.protocols.logprobs import chat_logprobs
from genloop.server.protocols.openai_tools import ClientToolCall
from genloop.server.protocols.responses import ResponseRequest
from genloop.server.protocols.writing import (
    BlockKind,
    BlockWriter,
    as_chunk,
    ignored_fields_entry,
    new_id,
)

_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}


class ResponseWriter(BlockWriter):
    """Formats a completion as a reply of OpenAI's Responses API.

    Each run of reasoning, each run of text and each tool call becomes one output item. If the
    client asked for a reasoning summary, the reasoning goes in the item's `summary`, since such
    clients show nothing else. Otherwise the reasoning goes in the item's `content`.
    """

    def __init__(self, parsed: ParsedRequest, served: ServedModel) -> None:
        super().__init__()
        self._request: ResponseRequest = parsed.request
        self._tokenizer = served.tokenizer
        self._common_fields = _constant_fields(parsed, served)
        self._sequence_numbers = count()
        self._output: list[Body] = []  # The finished output items.
        self._item_id = ""
        self._pending_logprobs: list[TokenLogprob] = []  # For tokens whose text is still held back.
        self._logprobs: list[Body] = []  # For the output item that is being written.

    def full_body(self, results: list[Result]) -> Body:
        (result,) = results
        list(self.chunk_events(0, replace(as_chunk(result), logprobs=self._text_logprobs(result))))
        return self._final_response(result)

    def start_events(self, prompt_lengths: list[int]) -> list[ServerSentEvent]:
        response = self._response("in_progress")
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def heartbeat_events(self) -> list[ServerSentEvent]:
        return [self._event("in_progress", response=self._response("in_progress"))]

    def chunk_events(self, index: int, chunk: Chunk) -> Iterator[ServerSentEvent]:
        self._pending_logprobs += chunk.logprobs or ()
        yield from super().chunk_events(index, chunk)
        if chunk.reasoning or chunk.tool_calls:
            self._pending_logprobs = []

    def end_events(self, results: list[Result]) -> list[ServerSentEvent]:
        response = self._final_response(results[0])
        return [self._event(response["status"], response=response)]

    def error_events(self, error: ApiError) -> list[ServerSentEvent]:
        details = {"code": error.code, "message": str(error), "param": error.param}
        told = {"type": "error", "sequence_number": next(self._sequence_numbers), **details}
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        return [ServerSentEvent(told, "error"), self._event("failed", response=response)]

    @property
    def _client_call(self) -> ClientToolCall:
        return self._request.toolbox.to_client_call(self._call)

    def _call_text(self) -> str:
        return self._client_call.text

    def _block_start_events(self, kind: BlockKind) -> Iterator[ServerSentEvent]:
        prefix = "ctc_" if kind == "call" and self._client_call.is_custom else _ID_PREFIXES[kind]
        self._item_id, self._logprobs = new_id(prefix), []
        item = self._item(kind, None, "in_progress")
        yield self._event("output_item.added", output_index=len(self._output), item=item)
        if kind != "call":
            name = "reasoning_summary_part" if self._is_summary(kind) else "content_part"
            yield self._part_event(kind, f"{name}.added", part=self._part(kind, ""))

    def _block_delta_events(self, kind: BlockKind, piece: str) -> Iterator[ServerSentEvent]:
        more = {}
        if kind == "text":
            shown = [entry for entry in self._pending_logprobs if not self._is_special_token(entry)]
            more["logprobs"], self._pending_logprobs = chat_logprobs(shown, self._tokenizer), []
            self._logprobs += more["logprobs"]
        yield self._part_event(kind, f"{self._text_event_name(kind)}.delta", delta=piece, **more)

    def _block_end_events(
        self, kind: BlockKind, text: str, is_truncated: bool
    ) -> Iterator[ServerSentEvent]:
        done = f"{self._text_event_name(kind)}.done"
        if kind == "call" and self._client_call.is_custom:
            yield self._part_event(kind, done, input=text)
        elif kind == "call":
            yield self._part_event(kind, done, name=self._client_call.name, arguments=text)
        else:
            more = {"logprobs": self._logprobs} if kind == "text" else {}
            yield self._part_event(kind, done, text=text, **more)
            name = "reasoning_summary_part" if self._is_summary(kind) else "content_part"
            yield self._part_event(kind, f"{name}.done", part=self._part(kind, text))
        item = self._item(kind, text, "incomplete" if is_truncated else "completed")
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _is_summary(self, kind: BlockKind) -> bool:
        return kind == "reasoning" and bool(self._request.reasoning.summary)

    def _text_event_name(self, kind: BlockKind) -> str:
        if kind == "reasoning":
            return "reasoning_summary_text" if self._is_summary(kind) else "reasoning_text"
        if kind == "text":
            return "output_text"
        is_custom = self._client_call.is_custom
        return "custom_tool_call_input" if is_custom else "function_call_arguments"

    def _item(self, kind: BlockKind, text: str | None, status: str) -> Body:
        """Return the JSON object for the current output item.

        `text` is the item's whole text, or a tool call's arguments. Pass None for an item that has
        only just started.
        """
        item: Body = {"id": self._item_id, "status": status}
        if kind == "call":
            name, namespace, is_custom, _ = self._client_call
            item |= {"call_id": self._call.id, "name": name}
            item |= {"namespace": namespace} if namespace else {}
            if is_custom:
                return item | {"type": "custom_tool_call", "input": text or ""}
            return item | {"type": "function_call", "arguments": text or ""}
        parts = [] if text is None else [self._part(kind, text)]
        if kind == "text":
            return item | {"type": "message", "role": "assistant", "content": parts}
        if self._is_summary(kind):
            return item | {"type": "reasoning", "summary": parts}
        return item | {"type": "reasoning", "summary": [], "content": parts}

    def _part(self, kind: BlockKind, text: str) -> Body:
        if kind == "text":
            logprobs = list(self._logprobs)
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
        part_type = "summary_text" if self._is_summary(kind) else "reasoning_text"
        return {"type": part_type, "text": text}

    def _part_event(self, kind: BlockKind, name: str, /, **fields: object) -> ServerSentEvent:
        place = {"item_id": self._item_id, "output_index": len(self._output)}
        if kind != "call":
            place["summary_index" if self._is_summary(kind) else "content_index"] = 0
        return self._event(name, **place, **fields)

    def _event(self, name: str, /, **fields: object) -> ServerSentEvent:
        kind, number = f"response.{name}", next(self._sequence_numbers)
        return ServerSentEvent({"type": kind, "sequence_number": number, **fields}, kind)

    def _response(self, status: str) -> Body:
        state = {"status": status, "error": None, "incomplete_details": None}
        return self._common_fields | state | {"output": list(self._output)}

    def _final_response(self, result: Result) -> Body:
        usage = result.usage
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }
        if result.finish_reason != "length":
            return self._response("completed") | {"usage": counts, "completed_at": int(time.time())}
        why = {"reason": "max_output_tokens"}
        return self._response("incomplete") | {"usage": counts, "incomplete_details": why}

    def _text_logprobs(self, result: Result) -> list[TokenLogprob]:
        """Return the logprobs of the tokens in `result.text`, without reasoning or tool calls."""
        entries, left = [], len(result.text.encode())
        for entry in (result.logprobs or [])[result.usage.reasoning_tokens :]:
            if left > 0 and not self._is_special_token(entry):
                entries.append(entry)
                left -= len(self._tokenizer.token_bytes(entry.token_id))
        return entries

    def _is_special_token(self, entry: TokenLogprob) -> bool:
        return entry.token_id in self._tokenizer.special_tokens


def _constant_fields(parsed: ParsedRequest, served: ServedModel) -> Body:
    """Return the reply's fields that stay constant during generation. Most echo the request."""
    request: ResponseRequest = parsed.request
    wanted = request.text.format
    shown: Body = {"type": wanted.type}
    if wanted.type == "json_schema":
        schema = parsed.options["json_schema"]
        shown |= {"name": wanted.name, "schema": schema, "strict": wanted.strict}
    defaults = served.handle.defaults
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": served.settings.name,
        "instructions": request.instructions,
        "tools": [tool.model_dump() for tool in request.tools if not isinstance(tool, VendorOnly)],
        "tool_choice": request.tool_choice if request.tool_choice_option else "auto",
        "parallel_tool_calls": request.parallel_tool_calls,
        "text": {"format": shown},
        "reasoning": request.reasoning.model_dump(include={"effort", "summary"}),
        "max_output_tokens": request.max_output_tokens,
        "temperature": parsed.options.get("temperature", defaults.temperature),
        "top_p": parsed.options.get("top_p", defaults.top_p),
        "top_logprobs": request.top_logprobs,
        "metadata": request.metadata,
        "previous_response_id": None,
        "background": False,
        "store": False,
        "truncation": "disabled",
        **ignored_fields_entry(parsed),
    }
