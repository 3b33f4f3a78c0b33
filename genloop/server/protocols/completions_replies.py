"""Writes the replies to OpenAI's chat completions and text completions."""

import time
from abc import ABC, abstractmethod
from collections import Counter

from genloop.results import Chunk, Result, ToolCall
from genloop.server.interface import ApiError, Body, ParsedRequest, ServedModel, ServerSentEvent
from genloop.server.protocols.completions import ChatRequest, CompletionRequest, SamplingFields
from genloop.server.protocols.logprobs import CompletionLogprobs, chat_logprobs, vllm_logprobs
from genloop.server.protocols.openai_tools import Toolbox
from genloop.server.protocols.writing import as_chunk, ignored_fields_entry, new_id

_DONE = ServerSentEvent("[DONE]")
_EMPTY_CHUNK = Chunk("", "", [], [], None, None)
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def openai_error(error: ApiError) -> Body:
    """Return the body of an error response in OpenAI's format."""
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    details = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": details}


class _ChoicesWriter(ABC):
    """The base class for writing OpenAI replies that have one `choices` entry per completion."""

    _ID_PREFIX: str
    _EVENT_OBJECT: str

    def __init__(self, parsed: ParsedRequest, served: ServedModel) -> None:
        self._parsed, self._tokenizer = parsed, served.tokenizer
        self._sampling: SamplingFields = parsed.request
        self._common_fields = {
            "id": new_id(self._ID_PREFIX),
            "created": int(time.time()),
            "model": served.settings.name,
        }
        self._first_event_fields = ignored_fields_entry(parsed)
        self._started: set[int] = set()
        self._unfinished = set(range(len(parsed.prompts) * parsed.num_choices))

    def start_events(self, prompt_lengths: list[int]) -> list[ServerSentEvent]:
        return []

    def chunk_events(self, index: int, chunk: Chunk) -> list[ServerSentEvent]:
        if chunk.finish_reason:
            self._unfinished.discard(index)
        return [ServerSentEvent(self._event([self._choice(index, chunk)]))]

    def heartbeat_events(self) -> list[ServerSentEvent]:
        """Return an event with no text, to keep the connection alive.

        The event looks like an empty chunk of the first completion that is still running.
        """
        indexes = sorted(self._unfinished)[:1]
        return [ServerSentEvent(self._event([self._empty_choice(index) for index in indexes]))]

    def end_events(self, results: list[Result]) -> list[ServerSentEvent]:
        if not self._sampling.stream_options.include_usage:
            return [_DONE]
        return [ServerSentEvent(self._event([]) | {"usage": self._usage(results)}), _DONE]

    def error_events(self, error: ApiError) -> list[ServerSentEvent]:
        return [ServerSentEvent(openai_error(error)), _DONE]

    def _build_body(self, object_type: str, results: list[Result]) -> Body:
        choices = [self._choice(index, as_chunk(result)) for index, result in enumerate(results)]
        reply = {"object": object_type, "choices": choices, "usage": self._usage(results)}
        return self._common_fields | reply | ignored_fields_entry(self._parsed)

    def _event(self, choices: list[Body]) -> Body:
        extra, self._first_event_fields = self._first_event_fields, {}
        return self._common_fields | {"object": self._EVENT_OBJECT, "choices": choices} | extra

    def _choice(self, index: int, chunk: Chunk) -> Body:
        is_first = index not in self._started
        self._started.add(index)
        text = chunk.text
        if self._sampling.include_stop_str_in_output and chunk.stop_string:
            text += chunk.stop_string
        choice: Body = {"index": index, "finish_reason": chunk.finish_reason, "logprobs": None}
        num_top = self._sampling.prompt_logprobs
        if num_top is not None and chunk.prompt_logprobs is not None:
            rows = vllm_logprobs(chunk.prompt_logprobs, num_top, self._tokenizer)
            choice["prompt_logprobs"] = rows
        return choice | self._content(index, chunk, text, is_first)

    @abstractmethod
    def _empty_choice(self, index: int) -> Body: ...

    @abstractmethod
    def _content(self, index: int, chunk: Chunk, text: str, is_first: bool) -> Body: ...

    def _usage(self, results: list[Result]) -> Body:
        usages = [result.usage for result in results]
        firsts = usages[:: self._parsed.num_choices]
        prompt = sum(usage.prompt_tokens for usage in firsts)
        completion = sum(usage.generated_tokens for usage in usages)
        drafted = sum(usage.drafted_tokens for usage in usages)
        accepted = sum(usage.accepted_tokens for usage in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(usage.reasoning_tokens for usage in usages),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }


class ChatWriter(_ChoicesWriter):
    _ID_PREFIX, _EVENT_OBJECT = "chatcmpl-", "chat.completion.chunk"

    def __init__(self, parsed: ParsedRequest, served: ServedModel) -> None:
        super().__init__(parsed, served)
        self._request: ChatRequest = parsed.request
        self._num_tool_calls = Counter[int]()  # By the completion's index.
        self._toolbox = Toolbox([*self._request.custom_tools.values()])

    def chunk_events(self, index: int, chunk: Chunk) -> list[ServerSentEvent]:
        # OpenAI's client counts log-probabilities twice if they are in a choice's first event.
        opens_apart = chunk.logprobs and index not in self._started
        opening = super().chunk_events(index, _EMPTY_CHUNK) if opens_apart else []
        return opening + super().chunk_events(index, chunk)

    def full_body(self, results: list[Result]) -> Body:
        reply = self._build_body("chat.completion", results)
        for choice in reply["choices"]:
            message = choice["message"] = choice.pop("delta") | {"refusal": None}
            for call in message.get("tool_calls", ()):
                del call["index"]
            if message.keys() & {"tool_calls", "function_call"} and not message["content"]:
                message["content"] = None
            if "prompt_logprobs" in choice:  # The choices share one prompt.
                reply["prompt_logprobs"] = choice.pop("prompt_logprobs")
        return reply

    def _empty_choice(self, index: int) -> Body:
        return self._choice(index, _EMPTY_CHUNK)

    def _content(self, index: int, chunk: Chunk, text: str, is_first: bool) -> Body:
        delta: Body = ({"role": "assistant"} if is_first else {}) | {"content": text}
        if chunk.reasoning and self._request.include_reasoning:
            # Clients disagree on the name.
            delta["reasoning"] = delta["reasoning_content"] = chunk.reasoning
        content: Body = {"delta": delta}
        calls = [self._tool_call(index, call) for call in chunk.tool_calls]
        if calls and self._request.uses_legacy_functions:
            delta["function_call"] = calls[0]["function"]
            content["finish_reason"] = "function_call"  # The completion ends at its one call.
        elif calls:
            delta["tool_calls"] = calls
        if chunk.logprobs is not None:
            entries = chat_logprobs(chunk.logprobs, self._tokenizer)
            content["logprobs"] = {"content": entries, "refusal": None}
        return content

    def _tool_call(self, index: int, call: ToolCall) -> Body:
        self._num_tool_calls[index] += 1
        name, _, is_custom, text = self._toolbox.to_client_call(call)
        kind, key = ("custom", "input") if is_custom else ("function", "arguments")
        head = {"index": self._num_tool_calls[index] - 1, "id": call.id, "type": kind}
        return head | {kind: {"name": name, key: text}}


class CompletionWriter(_ChoicesWriter):
    _ID_PREFIX, _EVENT_OBJECT = "cmpl-", "text_completion"

    def __init__(self, parsed: ParsedRequest, served: ServedModel) -> None:
        super().__init__(parsed, served)
        self._request: CompletionRequest = parsed.request
        self._logprobs: dict[int, CompletionLogprobs] = {}

    def full_body(self, results: list[Result]) -> Body:
        return self._build_body("text_completion", results)

    def _empty_choice(self, index: int) -> Body:
        """Return a `choices` entry with no text, which is streamed to keep the connection alive."""
        return {"index": index, "finish_reason": None, "logprobs": None, "text": ""}

    def _content(self, index: int, chunk: Chunk, text: str, is_first: bool) -> Body:
        request, which = self._request, index // self._parsed.num_choices
        echoes, echoed = request.echo and is_first, ""
        if echoes:
            prompt = request.prompts[which]
            echoed = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)
        if request.logprobs is None:
            return {"text": echoed + text}
        if is_first:
            self._logprobs[index] = CompletionLogprobs(request.logprobs, self._tokenizer)
        logprobs, before = self._logprobs[index], {}
        if echoes:
            first_id = self._parsed.prompts[which][0]
            before = logprobs.format_prompt(first_id, chunk.prompt_logprobs or (), echoed)
        columns = logprobs.format_generated(chunk.logprobs or ())
        joined = {name: before.get(name, []) + values for name, values in columns.items()}
        return {"text": echoed + text, "logprobs": joined}
