"""The data classes that generation and scoring return."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls", "cancelled", "timeout"]


@dataclass(frozen=True)
class ToolCall:
    """A tool call that the model asks for.

    The application runs the tool, and sends the tool's output back to the model.
    """

    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)  # Send it back as the output's tool_call_id.


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the model's raw logits, before any sampling option."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # The likeliest token ids and their log-probabilities.
    rank: int = 0  # The token's rank in the whole vocabulary, where the likeliest is 1.


@dataclass(frozen=True)
class Usage:
    """The token counts of one request."""

    prompt_tokens: int
    cached_tokens: int  # Prompt tokens whose KV cache was reused.
    generated_tokens: int
    drafted_tokens: int = 0  # Tokens that speculative decoding proposed and the model checked.
    accepted_tokens: int = 0  # Drafted tokens that were accepted. Each saved a decode step.
    reasoning_tokens: int = 0  # Generated tokens that are reasoning, including its delimiters.


@dataclass(frozen=True)
class Timings:
    """The time to the first token, in seconds, and the prefill and decode speeds."""

    first_token_s: float
    prefill_tokens_per_s: float
    decode_tokens_per_s: float


@dataclass(frozen=True)
class Chunk:
    """One item of a stream: the text, reasoning and tool calls that one token adds.

    A token's text may arrive in a later chunk. For example, "<th" is held back until it is clear
    whether it begins `<think>`. The same goes for anything that may begin a stop string or a tool
    call.
    """

    text: str
    reasoning: str
    token_ids: list[int]
    tool_calls: list[ToolCall]
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason | None
    prompt_logprobs: list[TokenLogprob] | None = None  # Set only in the first chunk.
    stop_string: str | None = None  # Set only in the last chunk.


@dataclass(frozen=True)
class Result:
    """A finished completion.

    `token_ids` holds the generated tokens, including any stop token.
    """

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason
    usage: Usage
    timings: Timings = field(compare=False)
    prompt_logprobs: list[TokenLogprob] | None = None  # For each prompt token after the first.
    stop_string: str | None = None  # The string in the option `stop` that ended generation.

    @property
    def message(self) -> dict[str, Any]:
        """The completion as an assistant message in the OpenAI form.

        The message includes any reasoning and tool calls, so it can be appended to the conversation
        for the next turn.
        """
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [_to_openai_tool_call(call) for call in self.tool_calls]
        return message


@dataclass(frozen=True)
class Score:
    """The log-probabilities and the perplexity that a model gives to a text."""

    token_ids: list[int]
    logprobs: list[float]  # For each token after the first, given the tokens before it.
    perplexity: float


def _to_openai_tool_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}
