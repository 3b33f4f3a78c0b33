"""Parses requests to OpenAI's chat completions and text completions APIs.

vLLM's extra fields are accepted too.
"""

from copy import copy
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from genloop.sampling.options import validate_int
from genloop.server.interface import Body, ParsedRequest, ServedModel
from genloop.server.protocols.envelope import (
    NEEDS_STATE,
    ClientFields,
    Count,
    RequestFields,
    report_ignored,
    unsupported_error,
)
from genloop.server.protocols.formats import OutputFormatFields
from genloop.server.protocols.logprobs import (
    MAX_LOGPROBS,
    TopLogprobsCount,
    check_prompt_logprobs_limit,
)
from genloop.server.protocols.openai_tools import CustomTool, custom_arguments
from genloop.server.protocols.translating import (
    decode_text_file,
    file_part,
    require_inline_media,
    text_part,
    tokenize_prompt,
    tokenize_text,
    unenforced_strict_fields,
)
from genloop.text.messages import role_of
from genloop.text.tool_calls.tools import tool_schemas
from genloop_models.errors import ArgumentError

MAX_CHOICES = 16

# These become genloop's options of the same name. They are listed one by one, so that a client
# cannot set an option that takes a path or a model.
_PASSTHROUGH_FIELDS = """temperature top_p top_k min_p seed stop stop_token_ids logit_bias
    presence_penalty frequency_penalty repetition_penalty ignore_eos prompt_logprobs""".split()


class StreamOptions(RequestFields):
    INERT: ClassVar = {"include_obfuscation"}
    NEUTRAL: ClassVar = {"continuous_usage_stats": False}

    include_usage: bool = False


class SamplingFields(OutputFormatFields, ClientFields):
    """The fields that chat completions and text completions share.

    Fields that are typed `Any` are validated later, as generation options.
    """

    INERT: ClassVar = """model metadata service_tier prediction request_id
        prompt_cache_key prompt_cache_options prompt_cache_retention""".split()
    NEUTRAL: ClassVar = {
        "best_of": 1,
        "echo": False,
        "length_penalty": 1,
        "modalities": ["text"],
        "priority": 0,
        "skip_special_tokens": True,
        "spaces_between_special_tokens": True,
        "store": False,
        "use_beam_search": False,
        "verbosity": "medium",
    }

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count | None = None
    prompt_logprobs: TopLogprobsCount | None = None
    include_stop_str_in_output: bool = False
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    seed: Any = None
    stop: Any = None
    stop_token_ids: Any = None
    logit_bias: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = None
    ignore_eos: Any = None

    def sampling_options(self) -> Body:
        options = self.explicit_fields(*_PASSTHROUGH_FIELDS)
        if type(self.seed) is int:
            options["seed"] %= 1 << 63  # OpenAI's seeds may be negative.
        if self.top_k == -1:  # vLLM's way to turn it off.
            options["top_k"] = 0
        for limit in self.explicit_fields("max_tokens", "max_completion_tokens").values():
            options["max_new_tokens"] = limit
        if self.min_tokens is not None:
            options["min_new_tokens"] = self.min_tokens
        return options


class ChatThinking(RequestFields):
    """The request field `thinking`, which turns the model's reasoning on or off.

    The field has Anthropic's format, which several chat completion servers also accept.
    """

    type: Literal["enabled", "adaptive", "disabled"]


def _as_thinking(value: Any) -> Any:
    return {"type": "enabled" if value else "disabled"} if isinstance(value, bool) else value


class ChatFields(RequestFields):
    """The fields of a chat completion request that determine its prompt."""

    messages: Annotated[list[Any], Field(min_length=1)]
    tools: Any = None
    tool_choice: Any = None
    functions: Any = None  # This and the next are deprecated forms of `tools` and `tool_choice`.
    function_call: Any = None
    thinking: Annotated[ChatThinking | None, BeforeValidator(_as_thinking)] = None
    reasoning_effort: str = ""
    continue_final_message: Any = None
    add_generation_prompt: bool = True
    documents: Any = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @cached_property
    def custom_tools(self) -> dict[int, CustomTool]:
        """The request's custom tools, keyed by their indexes in `tools`.

        In OpenAI's API, a custom tool takes free text instead of JSON arguments.
        """
        found = {}
        for index, tool in enumerate(self.tools if isinstance(self.tools, list) else ()):
            match tool:
                case {"type": "custom", "custom": dict(custom)}:
                    found[index] = CustomTool.from_body(custom | {"type": "custom"})
        return found

    @property
    def uses_legacy_functions(self) -> bool:
        """Whether the request uses OpenAI's deprecated `functions` field instead of `tools`.

        The reply must then use `function_call` instead of `tool_calls`.
        """
        return bool(self.functions) and not self.tools

    def convert_prompt(self) -> tuple[list[Any], Body, list[str]]:
        """Convert the request's prompt fields to genloop's form.

        Return the messages, the generation options, and the names of the fields that were ignored.
        """
        messages, ignored = _convert_messages(self.messages)
        require_inline_media(messages)
        options, unapplied = self._tool_options()
        if self.continue_final_message and role_of(messages[-1]) != "assistant":
            unapplied.insert(0, "continue_final_message")
        else:
            options |= self.explicit_fields("continue_final_message")
        return messages, options | self._template_options(), unapplied + ignored

    def _tool_options(self) -> tuple[Body, list[str]]:
        if self.uses_legacy_functions:
            options = {"tools": tool_schemas(self.functions), "tool_choice": self.function_call}
            return options | {"parallel_tool_calls": False}, [*self.explicit_fields("tool_choice")]
        options = self.explicit_fields("tool_choice")
        legacy = self.explicit_fields("functions", "function_call")
        unapplied = [name for name, value in legacy.items() if value]
        if self.tools is not None:
            given = copy(self.tools)
            for index, custom in self.custom_tools.items():
                given[index] = custom.as_function()
                unapplied += [f"tools[{index}].custom.{name}" for name in custom.ignored_fields()]
            tools = tool_schemas(given)
            last = {tool["function"]["name"]: tool for tool in tools}  # The last of a name wins.
            options["tools"] = list(last.values())
            is_kept = [last[tool["function"]["name"]] == tool for tool in tools]
            unapplied += [f"tools[{index}]" for index, kept in enumerate(is_kept) if not kept]
        return options, unapplied

    def _template_options(self) -> Body:
        variables = self.explicit_fields("add_generation_prompt", "documents")
        thinking = self.chat_template_kwargs.get("enable_thinking")
        if self.reasoning_effort:
            thinking = self.reasoning_effort != "none"
            if thinking:
                variables["reasoning_effort"] = self.reasoning_effort
        variables |= {k: v for k, v in self.chat_template_kwargs.items() if v is not None}
        return {
            "thinking": thinking if self.thinking is None else self.thinking.type != "disabled",
            "chat_template_kwargs": variables,
        }


class ChatRequest(SamplingFields, ChatFields):
    NEUTRAL: ClassVar = SamplingFields.NEUTRAL | {"add_special_tokens": False}

    logprobs: bool = False
    top_logprobs: Any = 0
    parallel_tool_calls: Any = None
    include_reasoning: bool = True
    web_search_options: Any = None  # Declared so that even `{}` is reported as ignored.


class CompletionRequest(SamplingFields):
    prompt: Any = None
    logprobs: TopLogprobsCount | None = None
    echo: bool = False
    best_of: Any = 1
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        given = self.prompt
        is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
        return given if is_several else [given]


def parse_chat_request(body: Body, served: ServedModel) -> ParsedRequest:
    request = ChatRequest.from_body(body)
    messages, prompting, unapplied_prompting = request.convert_prompt()
    formatting, unapplied = request.format_options()
    unapplied += [*unapplied_prompting, *request.explicit_fields("web_search_options")]
    options = request.sampling_options() | prompting | formatting
    options = request.explicit_fields("parallel_tool_calls") | options
    unapplied += unenforced_strict_fields(options, served)
    if request.logprobs:
        options["logprobs"] = validate_int("top_logprobs", request.top_logprobs, 0, MAX_LOGPROBS)
    elif request.top_logprobs:
        unapplied.append("top_logprobs")
    if request.prompt_logprobs is not None:
        length = len(tokenize_prompt(served, messages, options))
        check_prompt_logprobs_limit(length * request.n, request.prompt_logprobs)
    ignored = report_ignored(request, unapplied)
    return ParsedRequest(
        [messages], options, request.stream, request, ignored, request.client_identity, request.n
    )


def parse_completion_request(body: Body, served: ServedModel) -> ParsedRequest:
    request = CompletionRequest.from_body(body)
    prompts = request.prompts
    if (total := len(prompts) * request.n) > MAX_CHOICES:
        raise ArgumentError(f"A request may ask for {MAX_CHOICES} answers, not {total}.")
    if not all(isinstance(prompt, str) or _is_token_ids(prompt) for prompt in prompts):
        raise ArgumentError("prompt must be text or token ids, or a list of either.")
    formatting, unapplied = request.format_options()
    if request.best_of not in (1, request.n):
        unapplied.append("best_of")
    options = {"raw": True, "max_new_tokens": 16}  # As in OpenAI's API.
    options |= request.sampling_options() | formatting | request.explicit_fields("logprobs")
    if request.echo and request.logprobs is not None:
        options["prompt_logprobs"] = max(request.logprobs, request.prompt_logprobs or 0)
    if "prompt_logprobs" in options or not request.add_special_tokens:
        add_bos = request.add_special_tokens
        prompts = [tokenize_text(served, p, add_bos) if isinstance(p, str) else p for p in prompts]
    if "prompt_logprobs" in options:
        check_prompt_logprobs_limit(sum(map(len, prompts)) * request.n, options["prompt_logprobs"])
    ignored = report_ignored(request, unapplied)
    return ParsedRequest(
        prompts, options, request.stream, request, ignored, request.client_identity, request.n
    )


def _is_token_ids(prompt: object) -> bool:
    """Return whether a prompt looks like a list of token ids, judging by its first item.

    The other items are validated later, once the prompt's length has been checked.
    """
    return isinstance(prompt, list) and (not prompt or type(prompt[0]) is int)


def _convert_messages(messages: list[Any]) -> tuple[list[Any], list[str]]:
    """Convert OpenAI's messages to the simpler form that genloop accepts.

    Return the converted messages, and the paths of the fields that were ignored. Invalid values are
    left unchanged, so that genloop's own validation reports them later.
    """
    ignored: list[str] = []
    converted = [_convert_message(m, f"messages[{i}]", ignored) for i, m in enumerate(messages)]
    return converted, ignored


def _convert_message(original: Any, field_path: str, ignored: list[str]) -> Any:
    if not isinstance(original, dict):
        return original
    message, content = dict(original), original.get("content")
    if isinstance(original.get("audio"), dict) and "id" in original["audio"]:
        raise unsupported_error(f"{field_path}.audio", NEEDS_STATE)
    if isinstance(content, list):
        message["content"] = [
            _convert_part(part, f"{field_path}.content[{i}]", ignored)
            for i, part in enumerate(content)
        ]
    if not content and original.get("refusal"):
        message["content"] = message.pop("refusal")
    elif original.get("refusal"):
        ignored.append(f"{field_path}.refusal")
    if original.get("role") == "function":
        message |= {"role": "tool", "content": message.get("content") or ""}
    if isinstance(calls := original.get("tool_calls"), list) and calls:
        message["tool_calls"] = [*map(_convert_tool_call, calls)]
    elif original.get("function_call"):
        message["tool_calls"] = [message.pop("function_call")]
    return message


def _convert_part(part: Any, field_path: str, ignored: list[str]) -> Any:
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"type": "file", "file": dict(file)}:
            if file.get("file_id"):
                raise unsupported_error("file_id", NEEDS_STATE)
            content = decode_text_file(str(file.get("file_data") or ""))
            if content is None:
                ignored.append(f"{field_path}.file")
            return file_part(str(file.get("filename") or ""), content)
        case {"type": "image_url", "image_url": {"detail": "low" | "high" | "original"}}:
            ignored.append(f"{field_path}.image_url.detail")
    return part


def _convert_tool_call(call: Any) -> Any:
    match call:
        case {"type": "custom", "custom": {"name": name, "input": text}}:
            return {"id": call.get("id"), "name": name, "arguments": custom_arguments(text)}
    return call
