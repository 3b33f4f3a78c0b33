"""The `Model` class, and the top-level functions `load`, `generate` and `stream`."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Self, Unpack

import numpy as np

from genloop import DEFAULT_MODEL
from genloop.api.chat import Chat, restore_chat
from genloop.api.generator import Generator
from genloop.api.keywords import GenerationOptions, LoadAndGenerationOptions
from genloop.api.streams import (
    MAX_UNREAD_CHUNKS,
    AsyncStream,
    DeferredStream,
    Stream,
    aread_to_end,
    read_to_end,
)
from genloop.engine.direct import all_logits
from genloop.providers.options import OptionValues
from genloop.results import Result, Score
from genloop.runtime.loading import LoadOptions
from genloop.runtime.prompts import Prompt, checked_token_ids
from genloop.runtime.runtime import Runtime
from genloop.sampling.draw import logsumexp
from genloop.sampling.options import RequestOptions
from genloop.scheduler.driver import AsyncAnswer
from genloop_models.errors import ArgumentError
from genloop_models.source.opening import Source


class Model:
    """A model that is loaded on one device, as returned by `genloop.load`.

    Threads and asyncio tasks may share a model, and their requests are then batched. To free the
    model's memory promptly, call `close` or use the model in a `with` block.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def provider(self) -> str:
        """The name of the execution provider in use, such as "cpu". It is never "auto"."""
        return self._runtime.device.provider.name

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its completion may have together."""
        return self._runtime.context_length

    @property
    def vocab_size(self) -> int:
        """The size of the vocabulary: the number of logits that the model gives for a position."""
        return self._runtime.vocab_size

    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Result:
        """Generate a completion for one prompt.

        If the prompt shares a prefix with an earlier prompt, that prefix's KV cache is reused.

        Args:
            prompt: A string, a list of messages in the OpenAI form, or token ids. A string becomes
                a user's message if the model has a chat template.
            options: See `GenerationOptions`.

        Raises:
            TooLongError: The prompt has more tokens than the context holds.
            ArgumentError: The prompt or an option is not valid.
            OutOfMemoryError: The prompt's KV cache does not fit in memory.
        """
        return read_to_end(self.stream(prompt, **options))

    def stream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Stream:
        """Generate a completion for one prompt, as a stream of chunks.

        The arguments are the same as for `generate`. They are validated before this method returns.
        """
        runtime = self._runtime
        request = runtime.new_request(prompt, runtime.resolve_options(options), MAX_UNREAD_CHUNKS)
        return Stream(runtime.scheduler, request)

    async def agenerate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Result:
        """The asynchronous version of `generate`.

        Cancelling the asyncio task stops generation.
        """
        return await aread_to_end(self.astream(prompt, **options))

    def astream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> AsyncStream:
        """The asynchronous version of `stream`, for use with `async for`.

        The options are validated immediately. The prompt is not validated until the stream starts.
        """
        runtime = self._runtime
        chosen = runtime.resolve_options(options)
        new_request = partial(runtime.new_request, prompt, chosen, MAX_UNREAD_CHUNKS)
        return AsyncStream(AsyncAnswer(runtime.driver, lambda: (new_request(), None)))

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        each: Sequence[GenerationOptions | Mapping[str, Any]] | None = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Result]:
        """Generate completions for many prompts as a batch.

        The results are in the order of the prompts. Batching does not change a completion, except
        through floating-point rounding.

        Args:
            prompts: The prompts, each in any form that `generate` accepts.
            each: Per-prompt options, as one mapping for each prompt. These override `options`.
            options: The options for all of the prompts.
        """
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise ArgumentError(f"prompts must be a list of prompts, not {prompts!r:.60}.")
        runtime, prompts, requests = self._runtime, list(prompts), []
        each = [{}] * len(prompts) if each is None else each
        if len(each) != len(prompts) or not all(isinstance(item, Mapping) for item in each):
            raise ArgumentError(
                f"each must have one mapping of options for each of {len(prompts)} prompts."
            )
        runtime.resolve_options(options)
        for index, (prompt, overrides) in enumerate(zip(prompts, each, strict=True)):
            try:
                chosen = runtime.resolve_options({**options, **overrides})
                requests.append(runtime.new_request(prompt, chosen))
            except ArgumentError as cause:
                raise ArgumentError(f"prompts[{index}]: {cause}") from None
        streams = [Stream(runtime.scheduler, request) for request in requests]
        try:
            return [read_to_end(stream) for stream in streams]
        finally:
            for stream in streams:
                stream.close()

    def score(self, text: Prompt) -> Score:
        """Return the log-probabilities and the perplexity of a text, messages or token ids.

        A string is scored as it is. Messages go through the chat template, with
        `add_generation_prompt=False`. The first token gets no score, so the input needs at least
        two tokens.
        """
        runtime, logprobs = self._runtime, list[float]()
        options = runtime.resolve_options({"raw": True})
        ids, media = runtime.prompt_encoder.encode(text, options, add_generation_prompt=False)
        runtime.prompt_encoder.check_length(len(ids))
        if len(ids) < 2:
            raise ArgumentError("A text needs two tokens to be scored, since the first is given.")
        sequence = runtime.engine.new_sequence()
        # The last token is included, since with LongRoPE the keys depend on the total length.
        sequence.extend(ids, media)
        try:
            for logits in all_logits(runtime.engine, sequence):
                following = ids[len(logprobs) + 1 :][: len(logits)]
                rows = np.arange(len(following))
                logprobs += (logits[rows, following] - logsumexp(logits)[rows]).tolist()
        finally:
            runtime.engine.release(sequence)
        return Score(ids, logprobs, math.exp(min(-math.fsum(logprobs) / len(logprobs), 709)))

    def chat(
        self, system: str | None = None, tools: Sequence[Any] | None = None, trim: bool = False
    ) -> Chat:
        """Start a conversation.

        Args:
            system: The system prompt.
            tools: JSON schemas or Python functions, which are offered in every turn.
            trim: Drop the oldest turns when the context fills, instead of raising `TooLongError`.
        """
        return Chat(self._runtime, system, tools, trim)

    def generator(self, **options: Unpack[GenerationOptions]) -> Generator:
        """Create an empty `Generator`, for generating one token at a time.

        Call its `append` with a prompt before the first `step`.
        """
        runtime = self._runtime
        return Generator(runtime, runtime.resolve_options(options), runtime.engine.new_sequence())

    def restore(
        self, path: str | os.PathLike[str], **options: Unpack[GenerationOptions]
    ) -> Generator:
        """Restore a generator from a file that `Generator.save` wrote.

        Any `options` override the options that were saved.
        """
        return Generator._restore(self._runtime, path, dict(options))

    def restore_chat(self, path: str | os.PathLike[str]) -> Chat:
        """Restore a chat that `Chat.save` wrote."""
        return restore_chat(self._runtime, path)

    def encode(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> list[int]:
        """Return the token ids that `generate` would use for this prompt and these options."""
        runtime = self._runtime
        return runtime.prompt_encoder.encode(prompt, runtime.resolve_options(options))[0]

    def decode(self, ids: Sequence[int]) -> str:
        """Convert token ids to text, leaving out special tokens."""
        tokenizer = self._runtime.require_codec("decoding").tokenizer
        return tokenizer.decode(checked_token_ids(ids, self.vocab_size))

    def close(self) -> None:
        """Free the model's weights and KV caches. Its `Generator`s and `Chat`s stop working."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<genloop.Model {self._runtime.name} on {self.provider}>"


def load(
    model: Source = DEFAULT_MODEL,
    *,
    provider: str = "auto",
    cache_mode: str = "auto",
    rewrite: bool = True,
    prefill_chunk: int | None = None,
    threads: int | None = None,
    precision: str | None = None,
    device_id: int = 0,
    ep_library: Source | None = None,
    prefix_cache_bytes: int | None = None,
    provider_options: OptionValues | None = None,
    session_options: OptionValues | None = None,
    drafter: Source | None = None,
    adapter: Source | None = None,
    kv_precision: str | None = None,
    fused_decode: bool | None = None,
    max_cache_bytes: int | None = None,
) -> Model:
    """Load a model from an ONNX package, a safetensors checkpoint or a GGUF file.

    An ONNX package is a folder with an exported ONNX decoder and its configuration files.

    Args:
        model: A folder, a .onnx or .gguf file, a Hugging Face Hub id, or ollama:NAME.
        provider: The execution provider: auto, hip, migraphx, cuda, webgpu or cpu. Only "auto"
            falls back to another provider.
        cache_mode: How the KV cache is updated: "inplace", "swap" (copy between two buffers, for
            debugging), or "auto" (in place wherever possible).
        rewrite: Whether genloop may rewrite the ONNX graph. False runs the graph as exported.
        prefill_chunk: Tokens per prefill step. The default is automatic.
        threads: The number of CPU threads. The default comes from the model's configuration files,
            or else from onnxruntime.
        precision: The precision to convert a checkpoint to: fp32, fp16, bf16, int8 or int4. For an
            ONNX package that comes in several precisions, this selects one.
        device_id: Which of the execution provider's devices to use, counting from 0.
        ep_library: The path of an execution provider plugin.
        prefix_cache_bytes: The most KV cache to keep for prefix reuse. The default is
            automatic, and 0 turns reuse off.
        provider_options: Options for the execution provider. They override the model's settings.
        session_options: onnxruntime's session options and configuration entries. They override the
            model's settings too.
        drafter: For Gemma 4 only: the matching "assistant" draft model, as a folder or a Hub id.
            Requests then use it for speculative decoding by default.
        adapter: The folder or Hub id of a PEFT LoRA adapter. Conversion merges it into the
            weights. If an adapter is given as `model` instead, its base model is looked up.
        kv_precision: Set to "int8" to quantize the KV cache, in the layers where the execution
            provider supports that. By default, the cache keeps the model's own type.
        fused_decode: Whether to decode with genloop's fused GPU kernels instead of the execution
            provider's kernels. The default is automatic. True raises an error if the fused kernels
            cannot run the model.
        max_cache_bytes: The limit on all KV cache memory. The default is whatever is free.

    Raises:
        ModelError: The files are missing, damaged or not supported.
        ProviderError: The provider is absent, or cannot run the model.
        OutOfMemoryError: The weights cannot fit.
    """
    options = LoadOptions(
        provider,
        cache_mode,
        rewrite,
        prefill_chunk,
        threads,
        precision,
        device_id,
        ep_library,
        prefix_cache_bytes,
        provider_options,
        session_options,
        drafter,
        adapter,
        kv_precision,
        fused_decode,
        max_cache_bytes,
    )
    return Model(Runtime(model, options))


def generate(
    prompt: Prompt,
    model: Source | Model = DEFAULT_MODEL,
    **options: Unpack[LoadAndGenerationOptions],
) -> Result:
    """Generate one completion, loading a model just for this call.

    The model is closed afterwards. To generate more than once, use `load` instead.

    Args:
        prompt: A string, a list of messages in the OpenAI form, or token ids.
        model: A path or a model id, as for `load`. This may also be a loaded `Model`, which is
            left open.
        options: Any keyword arguments of `load` or of `Model.generate`.
    """
    with stream(prompt, model, **options) as answer:
        return read_to_end(answer)


def stream(
    prompt: Prompt,
    model: Source | Model = DEFAULT_MODEL,
    **options: Unpack[LoadAndGenerationOptions],
) -> Stream:
    """Stream one completion, loading a model just for this call.

    The arguments are the same as for `generate`. Nothing is loaded or validated until the first
    chunk is read. The model is closed when the stream ends, unless the caller passed a loaded
    `Model`.
    """
    return DeferredStream(lambda: _open_stream(prompt, model, dict(options)))


def _open_stream(prompt: Prompt, model: Source | Model, options: dict[str, Any]) -> Stream:
    """Start generating, and return the stream of chunks.

    If `model` is a path or an id, the model is loaded here, and is closed when the stream ends.
    """
    if isinstance(model, Model):
        return model.stream(prompt, **options)
    load_args = {name: options.pop(name) for name in load.__kwdefaults__ or () if name in options}
    RequestOptions().with_overrides(options)  # A bad option is refused before any download.
    load_args.setdefault("prefix_cache_bytes", 0)
    runtime = runtime_of(load(model, **load_args))
    try:
        request = runtime.new_request(prompt, runtime.resolve_options(options), MAX_UNREAD_CHUNKS)
    except BaseException:
        runtime.close()
        raise
    return Stream(runtime.scheduler, request, on_end=lambda result: runtime.close())


def runtime_of(model: Model) -> Runtime:
    """Return the private `Runtime` object that implements a model.

    This is for `genloop verify`, benchmarks and tests, which need a model's internals. The server,
    batch jobs and other commands use `genloop.frontend` instead.
    """
    return model._runtime
