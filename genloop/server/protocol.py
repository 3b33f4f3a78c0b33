"""OpenAI's request bodies, as genloop's prompts and options."""

import json
import re
from dataclasses import dataclass
from typing import Any, TypeVar

from genloop.sampling.options import whole_number
from genloop.text.messages import normalise
from genloop_models.errors import ArgumentError

T = TypeVar("T")
Body = dict[str, Any]

MAX_CHOICES = 16
MAX_LOGPROBS = 20

# Named, not derived, so that no option that takes a path or a model can come from a client.
_SAME_NAME = """temperature top_p top_k min_p seed stop logit_bias presence_penalty
    frequency_penalty repetition_penalty ignore_eos json_schema regex grammar thinking""".split()
_CHAT_ONLY = ("tools", "tool_choice", "parallel_tool_calls", "continue_final_message")
_RENAMED = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
}
_UNSUPPORTED = ("audio", "functions", "function_call", "suffix", "web_search_options")


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body(self) -> Body:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = (
            "server_error"
            if self.status >= 500
            else kinds.get(self.status, "invalid_request_error")
        )
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


@dataclass(frozen=True)
class Call:
    """One HTTP request. Each prompt is answered `choices` times."""

    is_chat: bool
    prompts: list[Any]
    options: Body
    choices: int
    stream: bool
    stream_usage: bool
    echo: bool = False


def parse_body(data: bytes) -> Body:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as cause:
        raise ArgumentError(f"The body is not valid JSON: {cause!s:.200}") from None
    if not isinstance(body, dict):
        raise ArgumentError("The body must be a JSON object.")
    return {key: value for key, value in body.items() if value is not None}


def chat_call(body: Body) -> Call:
    messages, options = _field(body, "messages", list, []), _options(body)
    if not messages:
        raise ArgumentError("messages must be a list of at least one message.")
    for image in normalise(messages)[1]:
        if not (isinstance(image, str) and re.match("data:", image, re.I)):
            raise ArgumentError(
                "An image must be a data: URL. The server fetches and opens nothing."
            )
    if _field(body, "logprobs", bool, False):
        options["logprobs"] = whole_number(
            "top_logprobs", body.get("top_logprobs", 0), 0, MAX_LOGPROBS
        )
    effort = _field(body, "reasoning_effort", str, "")
    thinking = _field(body, "chat_template_kwargs", dict, {}).get("enable_thinking")
    options.setdefault("thinking", effort != "none" if effort else thinking)
    if (schema := _response_schema(_field(body, "response_format", dict, {}))) is not None:
        options["json_schema"] = schema
    options |= {name: body[name] for name in _CHAT_ONLY if name in body}
    return _call(body, True, [messages], options)


def completion_call(body: Body) -> Call:
    prompt, options = body.get("prompt"), _options(body) | {"raw": True}
    is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts: Any = prompt if is_several else [prompt]
    if not all(
        isinstance(p, str) or (isinstance(p, list) and all(type(t) is int for t in p))
        for p in prompts
    ):
        raise ArgumentError("prompt must be text or token ids, or a list of either.")
    if "logprobs" in body:
        options["logprobs"] = whole_number("logprobs", body["logprobs"], 0, MAX_LOGPROBS)
    echo = _field(body, "echo", bool, False)
    if (echo and "logprobs" in body) or body.get("best_of", 1) not in (1, body.get("n")):
        raise ArgumentError("best_of, and echo together with logprobs, are not supported.")
    options.setdefault("max_new_tokens", 16)  # As in OpenAI's API.
    return _call(body, False, prompts, options, echo=echo)


def _field(body: Body, name: str, kind: type[T], default: T) -> T:
    value = default if body.get(name) is None else body[name]
    if not isinstance(value, kind):
        words = {list: "a list", dict: "an object", bool: "true or false", str: "text"}
        raise ArgumentError(f"{name} must be {words[kind]}, not {value!r:.60}.")
    return value


def _options(body: Body) -> Body:
    if unsupported := [name for name in _UNSUPPORTED if body.get(name)]:
        raise ArgumentError(f"{unsupported[0]} is not supported.")
    options = {name: body[name] for name in _SAME_NAME if name in body}
    if type(options.get("seed")) is int:
        options["seed"] %= 1 << 63  # OpenAI's seeds may be negative.
    return options | {
        ours: whole_number(name, body[name]) for name, ours in _RENAMED.items() if name in body
    }


def _call(body: Body, is_chat: bool, prompts: list[Any], options: Body, **more: bool) -> Call:
    choices = whole_number("n", body.get("n", 1), 1, MAX_CHOICES)
    if len(prompts) * choices > MAX_CHOICES:
        raise ArgumentError(
            f"A request may ask for {MAX_CHOICES} answers, not {len(prompts) * choices}."
        )
    usage = _field(_field(body, "stream_options", dict, {}), "include_usage", bool, False)
    return Call(
        is_chat, prompts, options, choices, _field(body, "stream", bool, False), usage, **more
    )


def _response_schema(response_format: Body) -> Any:
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    if response_format.get("type", "text") != "text":
        raise ArgumentError(
            "response_format must be text, json_object, or json_schema with a schema."
        )
    return None
