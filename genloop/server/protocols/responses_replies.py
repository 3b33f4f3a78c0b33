"""Writes the replies of OpenAI's Responses API."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from genloop.results import Chunk, Result, TokenLogprob
from genloop.server.interface import ApiError, Body, Call, Event, Served
from genloop.server.protocols.envelope import Foreign
from genloop.server.protocols.logprobs import chat_logprobs
from genloop.server.protocols.openai_tools import Called
from genloop.server.protocols.responses import ResponseRequest
from genloop.server.protocols.writing import BlockWriter, Kind, as_chunk, ignored_fields, new_id

_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}


class ResponseWriter(BlockWriter):
    """Formats a completion as a reply of OpenAI's Responses API.

    Each run of reasoning, each run of text and each tool call becomes one output item. If the
    client asked for a reasoning summary, the reasoning goes in the item's `summary`, since such
    clients show nothing else. Otherwise the reasoning goes in the item's `content`.
    """

    def __init__(self, call: Call, served: Served) -> None:
        super().__init__()
        self._request: ResponseRequest = call.fields
        self._tokenizer = served.tokenizer
        self._head = _head(call, served)
        self._numbers = count()
        self._output: list[Body] = []  # The finished output items.
        self._item_id = ""
        self._unshown: list[TokenLogprob] = []  # For tokens whose text is still held back.
        self._logprobs: list[Body] = []  # The open item's, so far.

    def whole(self, results: list[Result]) -> Body:
        (result,) = results
        list(self.events(0, replace(as_chunk(result), logprobs=self._of_text(result))))
        return self._ended(result)

    def opening(self, prompt_tokens: list[int]) -> list[Event]:
        response = self._response("in_progress")
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def heartbeat(self) -> list[Event]:
        return [self._event("in_progress", response=self._response("in_progress"))]

    def events(self, index: int, chunk: Chunk) -> Iterator[Event]:
        self._unshown += chunk.logprobs or ()
        yield from super().events(index, chunk)
        if chunk.reasoning or chunk.tool_calls:
            self._unshown = []

    def closing(self, results: list[Result]) -> list[Event]:
        response = self._ended(results[0])
        return [self._event(response["status"], response=response)]

    def failure(self, error: ApiError) -> list[Event]:
        details = {"code": error.code, "message": str(error), "param": error.param}
        told = {"type": "error", "sequence_number": next(self._numbers), **details}
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        return [Event(told, "error"), self._event("failed", response=response)]

    @property
    def _called(self) -> Called:
        return self._request.toolbox.called(self._call)

    def _call_text(self) -> str:
        return self._called.text

    def _opened(self, kind: Kind) -> Iterator[Event]:
        prefix = "ctc_" if kind == "call" and self._called.is_custom else _ID_PREFIXES[kind]
        self._item_id, self._logprobs = new_id(prefix), []
        item = self._item(kind, None, "in_progress")
        yield self._event("output_item.added", output_index=len(self._output), item=item)
        if kind != "call":
            name = "reasoning_summary_part" if self._is_summary(kind) else "content_part"
            yield self._part_event(kind, f"{name}.added", part=self._part(kind, ""))

    def _extended(self, kind: Kind, piece: str) -> Iterator[Event]:
        more = {}
        if kind == "text":
            shown = [entry for entry in self._unshown if not self._is_marker(entry)]
            more["logprobs"], self._unshown = chat_logprobs(shown, self._tokenizer), []
            self._logprobs += more["logprobs"]
        yield self._part_event(kind, f"{self._text_name(kind)}.delta", delta=piece, **more)

    def _closed(self, kind: Kind, text: str, is_cut: bool) -> Iterator[Event]:
        done = f"{self._text_name(kind)}.done"
        if kind == "call" and self._called.is_custom:
            yield self._part_event(kind, done, input=text)
        elif kind == "call":
            yield self._part_event(kind, done, name=self._called.name, arguments=text)
        else:
            more = {"logprobs": self._logprobs} if kind == "text" else {}
            yield self._part_event(kind, done, text=text, **more)
            name = "reasoning_summary_part" if self._is_summary(kind) else "content_part"
            yield self._part_event(kind, f"{name}.done", part=self._part(kind, text))
        item = self._item(kind, text, "incomplete" if is_cut else "completed")
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _is_summary(self, kind: Kind) -> bool:
        return kind == "reasoning" and bool(self._request.reasoning.summary)

    def _text_name(self, kind: Kind) -> str:
        if kind == "reasoning":
            return "reasoning_summary_text" if self._is_summary(kind) else "reasoning_text"
        if kind == "text":
            return "output_text"
        return "custom_tool_call_input" if self._called.is_custom else "function_call_arguments"

    def _item(self, kind: Kind, text: str | None, status: str) -> Body:
        """Return the JSON object for the current output item.

        `text` is the item's whole text, or a tool call's arguments. Pass None for an item that has
        only just started.
        """
        item: Body = {"id": self._item_id, "status": status}
        if kind == "call":
            name, namespace, is_custom, _ = self._called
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

    def _part(self, kind: Kind, text: str) -> Body:
        if kind == "text":
            logprobs = list(self._logprobs)
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
        return {
            "type": "summary_text" if self._is_summary(kind) else "reasoning_text",
            "text": text,
        }

    def _part_event(self, kind: Kind, name: str, /, **fields: object) -> Event:
        place = {"item_id": self._item_id, "output_index": len(self._output)}
        if kind != "call":
            place["summary_index" if self._is_summary(kind) else "content_index"] = 0
        return self._event(name, **place, **fields)

    def _event(self, name: str, /, **fields: object) -> Event:
        kind = f"response.{name}"
        return Event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)

    def _response(self, status: str) -> Body:
        state = {"status": status, "error": None, "incomplete_details": None}
        return self._head | state | {"output": list(self._output)}

    def _ended(self, result: Result) -> Body:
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

    def _of_text(self, result: Result) -> list[TokenLogprob]:
        """Return the log-probabilities of the tokens in `result.text`.

        The tokens of reasoning and of tool calls are left out.
        """
        entries, left = [], len(result.text.encode())
        for entry in (result.logprobs or [])[result.usage.reasoning_tokens :]:
            if left > 0 and not self._is_marker(entry):
                entries.append(entry)
                left -= len(self._tokenizer.token_bytes(entry.token_id))
        return entries

    def _is_marker(self, entry: TokenLogprob) -> bool:
        return entry.token_id in self._tokenizer.special


def _head(call: Call, served: Served) -> Body:
    """Return the fields of a Responses API reply that stay constant during generation.

    Most of these fields echo the request.
    """
    request: ResponseRequest = call.fields
    wanted = request.text.format
    shown: Body = {"type": wanted.type}
    if wanted.type == "json_schema":
        shown |= {
            "name": wanted.name,
            "schema": call.options["json_schema"],
            "strict": wanted.strict,
        }
    defaults = served.handle.defaults
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": served.settings.name,
        "instructions": request.instructions,
        "tools": [tool.model_dump() for tool in request.tools if not isinstance(tool, Foreign)],
        "tool_choice": request.tool_choice if request.choice else "auto",
        "parallel_tool_calls": request.parallel_tool_calls,
        "text": {"format": shown},
        "reasoning": request.reasoning.model_dump(include={"effort", "summary"}),
        "max_output_tokens": request.max_output_tokens,
        "temperature": call.options.get("temperature", defaults.temperature),
        "top_p": call.options.get("top_p", defaults.top_p),
        "top_logprobs": request.top_logprobs,
        "metadata": request.metadata,
        "previous_response_id": None,
        "background": False,
        "store": False,
        "truncation": "disabled",
        **ignored_fields(call),
    }
