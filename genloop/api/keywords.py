"""TypedDicts that give the type and the meaning of each public keyword argument.

Editors and type checkers read these TypedDicts. The command line also builds its flags from them,
and takes each flag's help from the first paragraph of the key's docstring. To keep the command line
quick to start, this module imports nothing heavy.

Defaults and validation are in `RequestOptions` and `LoadOptions`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypedDict

if TYPE_CHECKING:
    from genloop.api.model import Model
    from genloop.providers.options import OptionValues
    from genloop.sampling.options import LogitsProcessor


class Flag(NamedTuple):
    """Overrides the type, the names or the help text of an option's command-line flag."""

    value_type: Any  # A list type makes the flag repeatable, and None means no flag.
    names: str = ""  # Separated by spaces. A boolean flag that is named here has no --no- form.
    extra_help: str = ""  # Follows the docstring in the flag's help.


_JSON_FLAG = Flag(str, extra_help="Give JSON, or a file that holds it.")


class GenerationOptions(TypedDict, total=False):
    """The keyword arguments that control generation.

    An option that is omitted or None takes the model's default.
    """

    max_new_tokens: int | None
    """The most tokens to generate. By default, generation may fill the context, or reach the
    `max_length` in the model's configuration."""
    min_new_tokens: int | None
    """Generate at least this many tokens before any stop token."""
    timeout: float | None
    """End an answer this many seconds after it was requested, with the finish reason "timeout"."""
    temperature: float | None
    """The sampling temperature; 0 is greedy. It applies before `top_k`, `top_p` and `min_p`."""
    top_k: int | None
    """Sample from this many of the likeliest tokens. 0 is off."""
    top_p: float | None
    """Sample from the likeliest tokens that make up this much probability. 1 is off."""
    min_p: float | None
    """Drop tokens whose probability is below this fraction of the likeliest token's."""
    repetition_penalty: float | None
    """Penalize tokens that are in the prompt or the answer, as transformers does. 1 is off."""
    presence_penalty: float | None
    """Subtract this once from the logit of each token that is already in the answer."""
    frequency_penalty: float | None
    """Subtract this from a token's logit for each time that the token is in the answer."""
    logit_bias: Annotated[
        Mapping[int, float] | Mapping[str, float] | None,
        Flag(list[str], extra_help="Give ID=AMOUNT."),
    ]
    """Amounts to add to the logits of token ids. Minus infinity bans a token."""
    seed: int | None
    """Make sampling repeatable, whether a request runs alone, in a batch or with speculation."""
    stop: Annotated[str | Sequence[str] | None, Flag(list[str])]
    """Text that ends the answer, and is left out of it."""
    stop_token_ids: Annotated[Sequence[int] | None, Flag(list[int], "--stop-token-id")]
    """More tokens that end the answer, even with `ignore_eos`. Their text stays in the answer."""
    ignore_eos: Annotated[bool | None, Flag(bool, "--ignore-eos")]
    """Keep generating past the model's end-of-sequence tokens."""
    logprobs: int | None
    """Report each generated token's log-probability, with this many alternatives."""
    prompt_logprobs: int | None
    """Report the prompt's log-probabilities, with this many alternatives for each token.

    The first token has no log-probability. This option keeps a request from reusing cached prompts.
    """
    logits_processors: Annotated["Sequence[LogitsProcessor] | None", Flag(None)]
    """Functions `(token_ids, logits) -> logits`, which edit the logits before each token is
    sampled. `token_ids` holds the prompt and the answer so far."""
    system: str | None
    """A system prompt.

    If the messages begin with a system prompt too, this one goes before it.
    """
    thinking: bool | None
    """Turn the model's reasoning on or off, through the chat template's `enable_thinking`."""
    tools: Annotated[Sequence[Mapping[str, Any] | Callable[..., Any]] | None, _JSON_FLAG]
    """A list of the tools that the model may call. genloop never runs them.

    Each is a JSON schema or a Python function.
    """
    tool_choice: Annotated[str | Mapping[str, Any] | Callable[..., Any] | None, Flag(str)]
    """Whether the model must call a tool: auto, none, required, or the name of the one to call.

    The tool itself, or one of OpenAI's `tool_choice` objects, is accepted too.
    """
    parallel_tool_calls: bool | None
    """Allow several tool calls in one answer (the default), or end the answer at the first."""
    json_schema: Annotated[Mapping[str, Any] | Any, _JSON_FLAG]
    """A JSON schema that the answer must follow.

    Any type that Pydantic can describe is accepted too.
    """
    regex: str | None
    """A regular expression that the answer must match."""
    grammar: Annotated[str | None, Flag(str, extra_help="Give its text, or a file that holds it.")]
    """A grammar in llguidance's Lark syntax that the answer must follow."""
    images: Annotated[Any, Flag(list[str], "--image")]
    """An image to send with the prompt.

    Give a path, bytes, a `data:` URL or a PIL image, or a list of them.
    """
    audio: Annotated[Any, Flag(list[str])]
    """An audio clip of up to 30 seconds to send with the prompt: WAV, MP3, M4A and more.

    Give a path, bytes, a `data:` URL or samples, or a list of them. Samples are a float array at
    16 kHz, or `(array, rate)`.
    """
    speculate: Annotated[
        "Literal['ngram', False] | Model | None", Flag(str, extra_help="Give off for no drafts.")
    ]
    """The source of draft tokens for speculative decoding: "ngram" (a lookup in the text so far),
    or a smaller model with the same vocabulary. The default is `drafter`, if one was loaded, or
    else the model's multi-token prediction head. With neither, there are no drafts.

    False turns drafting off.
    """
    cache_salt: str | None
    """Share cached prefixes only with requests that have the same salt.

    Requests without a salt share with each other.
    """
    raw: Annotated[bool | None, Flag(bool, "--raw")]
    """Complete the prompt as it is: no chat template, and no parsing of reasoning or tool calls."""
    allow_special_tokens: Annotated[bool | None, Flag(bool, "--allow-special-tokens")]
    """Treat text such as "<eos>" in a message as a special token. By default, it is plain text."""
    continue_final_message: Annotated[bool | None, Flag(bool, "--continue-final-message")]
    """Continue the last message, which must be the assistant's, instead of starting a new one."""
    chat_template_kwargs: Annotated[Mapping[str, Any] | None, _JSON_FLAG]
    """Variables for the chat template, such as `reasoning_effort` or `add_generation_prompt`."""


class LoadArguments(TypedDict, total=False):
    """The keyword arguments of `load`."""

    provider: str
    """The execution provider: auto (the default), hip, migraphx, cuda, webgpu or cpu."""
    cache_mode: str
    """How each step updates the KV cache: inplace, swap (copy between two buffers, for debugging),
    or auto (the default: in place wherever possible)."""
    rewrite: bool
    """Rewrite the graph at load time (the default), or run it as exported."""
    prefill_chunk: int | None
    """The most prompt tokens to compute in one step."""
    threads: int | None
    """The number of CPU threads."""
    precision: str | None
    """fp32, fp16, bf16, int8 or int4: what to convert to, or which ONNX variant to load."""
    kv_precision: str | None
    """Set to int8 to quantize the KV cache, in the layers where the execution provider supports
    that. By default, the cache keeps the model's own type."""
    fused_decode: bool | None
    """Whether to decode on genloop's fused GPU kernels. By default, they are used where possible.
    If this is turned on and the kernels cannot run, loading fails."""
    device_id: int
    """Which of the execution provider's devices to use, counting from 0."""
    ep_library: Annotated[str | os.PathLike[str] | None, Flag(str, "--ep-library -epl")]
    """The path of an execution provider plugin."""
    prefix_cache_bytes: int | None
    """The limit on memory for cached prefixes that no request is using. 0 turns reuse off."""
    max_cache_bytes: int | None
    """The limit on all KV cache memory. By default, whatever is free."""
    drafter: Annotated[str | os.PathLike[str] | None, Flag(str)]
    """For Gemma 4 only: the matching "assistant" draft model, as a folder or a Hub id."""
    adapter: Annotated[str | os.PathLike[str] | None, Flag(str)]
    """A PEFT LoRA adapter to merge into the checkpoint: a folder or a Hub id."""
    provider_options: Annotated[
        "OptionValues | None", Flag(list[str], "--provider-option", "Give KEY=VALUE.")
    ]
    """The execution provider's options, which override those in the model folder."""
    session_options: Annotated[
        "OptionValues | None", Flag(list[str], "--session-option", "Give KEY=VALUE.")
    ]
    """onnxruntime's session options, which override those in the model folder."""


class LoadAndGenerationOptions(GenerationOptions, LoadArguments, total=False):
    """The keyword arguments of `genloop.generate` and `genloop.stream`.

    These two functions load a model and generate in one call, so they take both sets of options.
    """
