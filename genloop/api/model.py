"""A loaded model, and the one-call functions over it."""

import math
import os
from collections.abc import Generator as Yielding
from collections.abc import Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import numpy as np

from genloop import DEFAULT_MODEL
from genloop.api.chat import Chat
from genloop.api.generator import Generator
from genloop.api.loading import LoadOptions
from genloop.api.prompts import Prompt, token_ids
from genloop.api.runtime import Runtime
from genloop.api.streams import RUN_AHEAD, Stream, finish
from genloop.providers.options import OptionValues
from genloop.results import Chunk, Result, Score
from genloop.sampling.draw import log_normaliser
from genloop.sampling.options import Options
from genloop_models.errors import ArgumentError
from genloop_models.source.opening import Source


class Model:
    """Made by `load`. Threads may share it; their requests are then batched."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def provider(self) -> str:
        """The provider in use, which is what "auto" chose."""
        return self._runtime.device.provider.name

    @property
    def context_length(self) -> int:
        return self._runtime.context_length

    @property
    def vocab_size(self) -> int:
        return self._runtime.plan.vocab_size

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Answer a string, a list of messages, or token ids."""
        return finish(self.stream(prompt, **options))

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """As `generate`, chunk by chunk."""
        runtime = self._runtime
        return Stream(
            runtime.scheduler, runtime.request(prompt, runtime.options(options), RUN_AHEAD)
        )

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        each: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> list[Result]:
        """Answer many prompts together, as each would be alone. `each` has their own options."""
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise ArgumentError(f"prompts must be a list of prompts, not {prompts!r:.60}.")
        runtime, prompts, requests = self._runtime, list(prompts), []
        each = [{}] * len(prompts) if each is None else each
        if len(each) != len(prompts) or not all(isinstance(own, Mapping) for own in each):
            raise ArgumentError(
                f"each must have one mapping of options for each of {len(prompts)} prompts."
            )
        runtime.options(options)
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                requests.append(runtime.request(prompt, runtime.options({**options, **own})))
            except ArgumentError as cause:
                raise ArgumentError(f"prompts[{index}]: {cause}") from None
        streams = [Stream(runtime.scheduler, request) for request in requests]
        try:
            return [finish(stream) for stream in streams]
        finally:
            for stream in streams:
                stream.close()

    def score(self, text: str | Sequence[int]) -> Score:
        """How likely the model finds a text, taken as it is, or token ids."""
        runtime, logprobs = self._runtime, list[float]()
        ids, _ = runtime.prompter.encode(text, runtime.options({"raw": True}))
        runtime.prompter.require_fit(len(ids))
        if len(ids) < 2:
            raise ArgumentError("A text needs two tokens to be scored, since the first is given.")
        sequence = runtime.engine.new_sequence()
        sequence.extend(ids[:-1])
        sequence.marks = []
        try:
            for logits in runtime.engine.all_logits(sequence):
                following = ids[len(logprobs) + 1 :][: len(logits)]
                logprobs += (
                    logits[np.arange(len(logits)), following] - log_normaliser(logits)
                ).tolist()
        finally:
            runtime.engine.release(sequence)
        return Score(ids, logprobs, math.exp(min(-math.fsum(logprobs) / len(logprobs), 709)))

    def chat(
        self, system: str | None = None, tools: Sequence[Any] | None = None, trim: bool = False
    ) -> Chat:
        """Start a conversation. With `trim`, its oldest turns go when the context fills."""
        return Chat(self._runtime, system, tools, trim)

    def generator(self, **options: Any) -> Generator:
        """Start generating token by token."""
        runtime = self._runtime
        return Generator(runtime, runtime.options(options), runtime.engine.new_sequence())

    def restore(self, path: str | os.PathLike[str], **options: Any) -> Generator:
        """The generator that `Generator.save` wrote. Options given here replace the saved ones."""
        return Generator._restore(self._runtime, path, options)

    def restore_chat(self, path: str | os.PathLike[str]) -> Chat:
        """The chat that `Chat.save` wrote."""
        return Chat._restore(self._runtime, path)

    def encode(self, prompt: Prompt, **options: Any) -> list[int]:
        """The token ids that `generate` would start from."""
        return self._runtime.prompter.encode(prompt, self._runtime.options(options))[0]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of token ids, without control tokens."""
        tokenizer = self._runtime.rules.require_codec("decoding").tokenizer
        return tokenizer.decode(token_ids(ids, self.vocab_size))

    def close(self) -> None:
        """Return the weights and every cache. Generators and chats cannot be used afterwards."""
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
) -> Model:
    """Load an ONNX package or a safetensors checkpoint, from a folder, a .onnx file or a Hub id.

    Args:
        provider: hip, migraphx, cuda, webgpu or cpu. One that is named never falls back.
        cache_mode: inplace or swap. "auto" takes the best that each layer allows.
        rewrite: False runs the graph exactly as exported.
        prefill_chunk: Tokens per prefill step. None picks one.
        threads: CPU threads. None leaves it to the package, then to onnxruntime.
        precision: What to convert a checkpoint to, or which of a package's variants to take.
        device_id: Which of the provider's devices.
        ep_library: The path of a provider plugin.
        prefix_cache_bytes: The limit on idle cache memory. None picks one; 0 turns reuse off.
        provider_options: The provider's own options. They override the package's.
        session_options: onnxruntime's session options and configuration entries. Likewise.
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
    )
    return Model(Runtime(model, options))


def generate(prompt: Prompt, model: Source | Model = DEFAULT_MODEL, **options: Any) -> Result:
    """Load a model, answer and close it. Takes the options of both `load` and `Model.generate`."""
    if isinstance(model, Model):
        return model.generate(prompt, **options)
    with _load_for(model, options) as loaded:
        return loaded.generate(prompt, **options)


def stream(
    prompt: Prompt, model: Source | Model = DEFAULT_MODEL, **options: Any
) -> Yielding[Chunk, None, None]:
    """As `generate`, chunk by chunk."""
    loaded = model if isinstance(model, Model) else _load_for(model, options)
    try:
        with loaded.stream(prompt, **options) as chunks:
            yield from chunks
    finally:
        if loaded is not model:
            loaded.close()


def _load_for(source: Source, options: dict[str, Any]) -> Model:
    """Takes the load options out of `options`, and checks the rest before any download."""
    loading = {name: options.pop(name) for name in load.__kwdefaults__ or () if name in options}
    Options().updated(options, vocab_size=1 << 62)
    loading.setdefault("prefix_cache_bytes", 0)
    return load(source, **loading)
