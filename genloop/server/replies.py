"""Chunks and results, as OpenAI's replies."""

import json
import time
import uuid
from collections import Counter

from genloop.results import Chunk, Result, TokenLogprob, ToolCall
from genloop.server.interface import Event, Served
from genloop.server.protocol import ApiError, Body, Call


class Replies:
    """The replies to one call."""

    def __init__(self, call: Call, served: Served) -> None:
        self._call, self._tokenizer = call, served.tokenizer
        prefix = "chatcmpl" if call.is_chat else "cmpl"
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": served.settings.name,
        }
        self._started: set[int] = set()
        self._calls, self._offsets = Counter[int](), Counter[int]()

    def whole(self, results: list[Result]) -> Body:
        choices = []
        for index, result in enumerate(results):
            parts = (
                result.text,
                result.reasoning,
                result.token_ids,
                result.tool_calls,
                result.logprobs,
            )
            choice = self._choice(index, Chunk(*parts, result.finish_reason))
            if self._call.is_chat:
                message = choice["message"] = choice.pop("delta")
                for call in message.get("tool_calls", ()):
                    del call["index"]
                message["content"] = message["content"] or (None if "tool_calls" in message else "")
            choices.append(choice)
        kind = "chat.completion" if self._call.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage(results)}

    def opening(self, prompt_tokens: list[int]) -> list[Event]:
        return []

    def events(self, index: int, chunk: Chunk) -> list[Event]:
        return [Event(self._event([self._choice(index, chunk)]))]

    def closing(self, results: list[Result]) -> list[Event]:
        usage = Event(self._event([]) | {"usage": self._usage(results)})
        return [usage, Event("[DONE]")] if self._call.stream_usage else [Event("[DONE]")]

    def failure(self, error: ApiError) -> list[Event]:
        return [Event(error.body()), Event("[DONE]")]

    def _event(self, choices: list[Body]) -> Body:
        kind = "chat.completion.chunk" if self._call.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _choice(self, index: int, chunk: Chunk) -> Body:
        is_first = index not in self._started
        self._started.add(index)
        choice: Body = {"index": index, "finish_reason": chunk.finish_reason, "logprobs": None}
        if not self._call.is_chat:
            prompt = (
                self._call.prompts[index // self._call.choices]
                if self._call.echo and is_first
                else ""
            )
            if chunk.logprobs is not None:
                choice["logprobs"] = self._completion_logprobs(index, chunk.logprobs)
            return choice | {
                "text": (prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt))
                + chunk.text
            }
        delta: Body = ({"role": "assistant"} if is_first else {}) | {"content": chunk.text}
        if chunk.reasoning:
            # Clients disagree on the name.
            delta["reasoning"] = delta["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            delta["tool_calls"] = [self._tool_call(index, call) for call in chunk.tool_calls]
        if chunk.logprobs is not None:
            choice["logprobs"] = {
                "content": [
                    self._token(entry.token_id, entry.logprob)
                    | {"top_logprobs": [self._token(*top) for top in entry.top]}
                    for entry in chunk.logprobs
                ]
            }
        return choice | {"delta": delta}

    def _tool_call(self, index: int, call: ToolCall) -> Body:
        self._calls[index] += 1
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        return {
            "index": self._calls[index] - 1,
            "id": call.id,
            "type": "function",
            "function": function,
        }

    def _token(self, token_id: int, logprob: float) -> Body:
        data = self._tokenizer.token_bytes(token_id)
        # JSON has no infinity, and OpenAI uses this floor.
        return {
            "token": data.decode(errors="replace"),
            "logprob": max(logprob, -9999.0),
            "bytes": list(data),
        }

    def _completion_logprobs(self, index: int, entries: list[TokenLogprob]) -> Body:
        tokens, offsets = [self._token(entry.token_id, entry.logprob) for entry in entries], []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token["token"])
        tops = ([self._token(*top) for top in reversed(entry.top)] for entry in entries)
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": [{token["token"]: token["logprob"] for token in top} for top in tops],
            "text_offset": offsets,
        }

    def _usage(self, results: list[Result]) -> Body:
        firsts = [result.usage for result in results[:: self._call.choices]]
        prompt = sum(usage.prompt_tokens for usage in firsts)
        completion = sum(result.usage.generated_tokens for result in results)
        drafted = sum(result.usage.drafted_tokens for result in results)
        accepted = sum(result.usage.accepted_tokens for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(usage.cached_tokens for usage in firsts)
            },
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }
