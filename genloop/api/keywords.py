"""The keyword arguments of the public functions, as types that editors and checkers understand."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from genloop.providers.options import OptionValues
from genloop.sampling.options import LogitsProcessor

if TYPE_CHECKING:
    from genloop.api.model import Model


class GenerationOptions(TypedDict, total=False):
    """How to answer. An option that is left out, or is None, takes the package's default."""

    max_new_tokens: int | None
    """The most tokens to generate. By default, the room left in `max_length` or the context."""
    min_new_tokens: int | None
    """No stop token is chosen before this many tokens."""
    timeout: float | None
    """Seconds from the call, after which the answer ends with the finish reason "timeout"."""
    temperature: float | None
    """0 is greedy. It is applied first, then `top_k`, `top_p` and `min_p`."""
    top_k: int | None
    """Sample from this many of the likeliest tokens. 0 is off."""
    top_p: float | None
    """Sample from the likeliest tokens that make up this much probability."""
    min_p: float | None
    """Drop tokens whose probability is below this share of the best one's."""
    repetition_penalty: float | None
    """Over the prompt and the answer, as in transformers. 1 is off."""
    presence_penalty: float | None
    """Taken once from the logit of each token that was generated."""
    frequency_penalty: float | None
    """Taken from a token's logit for each time that it was generated."""
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    """Amounts to add to the logits of token ids. Minus infinity bans a token."""
    seed: int | None
    """The same seed gives the same draws alone, in a batch and with speculation."""
    stop: str | Sequence[str] | None
    """Text that ends the answer, and is left out of it."""
    stop_token_ids: Sequence[int] | None
    """Tokens that end the answer too, even with `ignore_eos`. Any text that they have is kept."""
    ignore_eos: bool | None
    """Go on past stop tokens."""
    logprobs: int | None
    """Report each token's log-probability, with this many alternatives."""
    prompt_logprobs: int | None
    """The same for each prompt token after the first. No cached prefix can then be reused."""
    logits_processors: Sequence[LogitsProcessor] | None
    """Functions `(token_ids, logits) -> logits`, which are given every token so far."""
    system: str | None
    """A system prompt. It goes before the one that the messages begin with, if they have one."""
    thinking: bool | None
    """Turn the model's reasoning on or off: the template's `enable_thinking`."""
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    """JSON schemas or Python functions that the model may call. genloop never runs them."""
    tool_choice: str | Mapping[str, Any] | Callable[..., Any] | None
    """`auto`, `none`, `required`, the one tool to call or its name, or one of OpenAI's objects."""
    parallel_tool_calls: bool | None
    """False ends the answer at its first call."""
    json_schema: Mapping[str, Any] | Any
    """What the answer must follow: a JSON schema, or any type that Pydantic can describe."""
    regex: str | None
    """A regular expression that the answer must match."""
    grammar: str | None
    """A grammar in llguidance's Lark syntax that the answer must follow."""
    images: Any
    """An image or a list of them: paths, bytes, `data:` URLs or PIL images."""
    audio: Any
    """A clip of up to 30 seconds, or a list of them: paths, bytes, `data:` URLs or samples.

    Files may be WAV, MP3, M4A and more. Samples are a float array at 16 kHz, or `(array, rate)`.
    """
    speculate: "Literal['ngram', False] | Model | None"
    """Where drafts come from: the text so far, or a smaller model with the same vocabulary.

    By default they come from the model's `drafter` or MTP head, if it has one. False turns
    drafting off.
    """
    cache_salt: str | None
    """A cached prefix is shared only among requests with the same salt, or with none."""
    raw: bool | None
    """Complete a string as it is: no template, and no parsing of reasoning or tool calls."""
    allow_special_tokens: bool | None
    """Read the spellings of markers in messages as tokens. By default they stay text."""
    continue_final_message: bool | None
    """Go on with the last message, which is the assistant's, in place of starting a new one."""
    chat_template_kwargs: Mapping[str, Any] | None
    """Variables for the chat template, such as `reasoning_effort` or `add_generation_prompt`."""


class LoadAndGenerationOptions(GenerationOptions, total=False):
    """The generation options, and the arguments of `load`, which describes them."""

    provider: str
    cache_mode: str
    rewrite: bool
    prefill_chunk: int | None
    threads: int | None
    precision: str | None
    device_id: int
    ep_library: str | os.PathLike[str] | None
    prefix_cache_bytes: int | None
    provider_options: OptionValues | None
    session_options: OptionValues | None
    drafter: str | os.PathLike[str] | None
    adapter: str | os.PathLike[str] | None
    kv_precision: str | None
    fused_decode: bool | None
    max_cache_bytes: int | None
