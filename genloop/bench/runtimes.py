"""Times text generation in genloop and in onnxruntime-genai.

Both runtimes get the same token ids, and take their timestamps at the same points.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from genloop.bench import roctx
from genloop.bench.job import BenchJob, RunTimes
from genloop_models.errors import ArgumentError

if TYPE_CHECKING:
    from genloop.scheduler.request import Request

clock = time.perf_counter

_DEVICE_ARGUMENTS = ("provider", "threads", "device_id", "ep_library")
_OGA_PROVIDERS = {"hip": "AMDGPU", "migraphx": "MIGraphX", "webgpu": "WebGPU"}


class TimedRuntime(Protocol):
    """A model that is loaded in genloop or in onnxruntime-genai, ready to be benchmarked.

    `run` generates a completion for each prompt, and returns the timings and the first completion's
    token ids. It does not tokenize. The caller measures that time, and `run` adds the given
    `tokenize_seconds` to the total.
    """

    vocab_size: int
    encode: Callable[[str], list[int]] | None
    decode: Callable[[list[int]], str] | None

    def run(
        self, prompts: list[list[int]], tokenize_seconds: float | None
    ) -> tuple[RunTimes, list[int]]: ...


class TimedGenloop:
    """Times text generation in genloop, for a benchmark."""

    def __init__(self, job: BenchJob, profile_prefix: str = "") -> None:
        # Processes that benchmark onnxruntime-genai import this module too. Importing genloop's
        # engine at the top of the file would add to their peak memory.
        from genloop.runtime.loading import LoadOptions
        from genloop.runtime.runtime import Runtime

        self._job = job
        self.runtime = Runtime(job.source, LoadOptions(**job.load, profile_prefix=profile_prefix))
        self.runtime.scheduler.max_batch = job.batch_size
        tokenizer = self.runtime.codec and self.runtime.codec.tokenizer
        self.encode: Callable[[str], list[int]] | None = tokenizer.encode if tokenizer else None
        self.decode: Callable[[list[int]], str] | None = tokenizer.decode if tokenizer else None
        self.vocab_size, self.cache_bytes = self.runtime.vocab_size, 0
        fixed = {"max_new_tokens": job.generation_length, "ignore_eos": True, "raw": True}
        given: dict[str, Any] = job.options | fixed | {"images": job.image}
        if given.get("speculate") not in (None, False, "ngram"):
            given["speculate"] = self._load_draft_model(given["speculate"])
        self._options = self.runtime.resolve_options(given)

    def count_image_tokens(self) -> int:
        """Return the number of tokens that the benchmark's image adds to a prompt."""
        if not self._job.image:
            return 0
        encoder = self.runtime.prompt_encoder
        return len(encoder.encode([encoder.placeholder_id("image") or 0], self._options)[0])

    def run(
        self, prompts: list[list[int]], tokenize_seconds: float | None
    ) -> tuple[RunTimes, list[int]]:
        from genloop.engine.direct import compute_pending

        runtime, job = self.runtime, self._job
        if job.image:
            runtime.prompt_encoder.clear_media_cache()
            placeholder = runtime.prompt_encoder.placeholder_id("image") or 0
            prompts = [[placeholder, *prompt] for prompt in prompts]
        started = clock()
        with roctx.profiler_range("vision encoder") if job.image else nullcontext():
            requests = [runtime.new_request(prompt, self._options) for prompt in prompts]
        encoded = clock()
        with roctx.profiler_range("prefill"):
            compute_pending(runtime.engine, [request.sequence for request in requests])
        with roctx.profiler_range("decode"):
            times = self._decode(requests)
        runtime.prefixes.clear()
        encoder = encoded - started if job.image else 0.0
        tokens = requests[0].sequence.tokens[requests[0].num_prompt_tokens :]
        sample = _make_run_times(tokenize_seconds, started, started, times, encoder)
        if self._options.speculate:
            drafted = sum(request.num_drafted_tokens for request in requests)
            accepted = sum(request.num_accepted_tokens for request in requests)
            sample = replace(sample, drafted=drafted, accepted=accepted)
        return sample, tokens

    def _decode(self, requests: "list[Request]") -> list[float]:
        """Decode a batch of requests to the end, and return a list of timestamps.

        Entry 0 is the start of decoding. Entry n is the time when the slowest request got its nth
        token.
        """
        from genloop.speculation.policy import LONGEST_DRAFT

        scheduler, wanted = self.runtime.scheduler, self._job.generation_length
        could_end_from = wanted - (LONGEST_DRAFT if self._options.speculate else 0)
        times = [clock()]
        for request in requests:
            scheduler.submit(request)
        while len(times) <= wanted:
            if len(times) >= could_end_from:
                self.cache_bytes = sum(r.sequence.cache.stats().nbytes for r in requests)
            scheduler.run_until(
                lambda: all(len(r.unread) >= len(times) or r.is_finished for r in requests)
            )
            now, last = clock(), times[-1]
            # A step of speculative decoding can deliver several tokens. Spread their timestamps
            # evenly over the step, or the median time per token could come out as zero.
            arrived = max(min(len(r.unread) for r in requests) + 1 - len(times), 1)
            times.extend(last + (now - last) * (i + 1) / arrived for i in range(arrived))
        for request in requests:
            if request.error:
                raise request.error
            if (count := len(request.sequence.tokens) - request.num_prompt_tokens) < wanted:
                raise ArgumentError(
                    f"The answer ended after {count:,} of {wanted:,} tokens, at a stop string, the "
                    "end of a constraint or the end of the context."
                )
        return times

    def _load_draft_model(self, source: str) -> object:
        import genloop

        device = {k: v for k, v in self._job.load.items() if k in _DEVICE_ARGUMENTS}
        return genloop.load(source, **device)


class TimedOga:
    """Times text generation in onnxruntime-genai, as a baseline for genloop."""

    def __init__(self, job: BenchJob) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime_genai as og

        self._og, self._job, folder, provider = og, job, Path(job.source), job.load["provider"]
        config = og.Config(str(folder))
        settings = json.loads((folder / "genai_config.json").read_text("utf-8-sig"))["model"]
        options = settings["decoder"].get("session_options", {}).get("provider_options", [])
        if job.load.get("ep_library"):
            name = f"{_OGA_PROVIDERS.get(provider, provider)}ExecutionProvider"
            og.register_execution_provider_library(name, job.load["ep_library"])
        name = _OGA_PROVIDERS.get(provider, provider)
        if not any(name.lower() == key.lower() for entry in options for key in entry):
            config.clear_providers()
            if provider != "cpu":
                config.append_provider(name)
        if provider == "cuda":
            import onnxruntime

            onnxruntime.preload_dlls()
        overlay: dict[str, Any] = {
            "decoder": {"session_options": {"intra_op_num_threads": job.load["threads"]}}
        }
        if settings.get("type") == "gemma4" and "speech" not in settings:
            overlay["speech"] = {"config_filename": ""}  # Or it refuses a package with no audio.
        config.overlay(json.dumps({"model": overlay, "search": {"batch_size": job.batch_size}}))
        self._model, self.vocab_size = og.Model(config), int(settings["vocab_size"])
        self.encode: Callable[[str], list[int]] | None = None
        self.decode: Callable[[list[int]], str] | None = None
        if (folder / "tokenizer.json").exists():
            tokenizer = og.Tokenizer(self._model)
            self.encode = lambda text: tokenizer.encode(text).tolist()
            self.decode = tokenizer.decode
        self._generator: Any = None

    def run(
        self, prompts: list[list[int]], tokenize_seconds: float | None
    ) -> tuple[RunTimes, list[int]]:
        job, length = self._job, len(prompts[0]) + self._job.generation_length
        started = clock()
        if self._generator:
            self._generator.rewind_to(0)
        params = self._og.GeneratorParams(self._model)
        search = {"top_k": job.options.get("top_k", 1), "top_p": job.options.get("top_p", 1.0)}
        search |= {"max_length": max(job.max_length, length)} if job.max_length else {}
        params.set_search_options(
            do_sample=bool(job.options.get("temperature")),
            min_length=length,
            batch_size=len(prompts),
            **search,
        )
        generator = self._generator or self._og.Generator(self._model, params)
        created = clock()
        with roctx.profiler_range("prefill"):
            generator.append_tokens(np.array(prompts, np.int32))
        with roctx.profiler_range("decode"):
            times = [clock()]
            for _ in range(job.generation_length):
                generator.generate_next_token()
                generator.is_done()
                times.append(clock())
        self._generator = generator if job.reuse_generator else None
        tokens = generator.get_sequence(0)[len(prompts[0]) :].tolist()
        return _make_run_times(tokenize_seconds, started, created, times, 0.0), tokens


def _make_run_times(
    tokenize_seconds: float | None,
    run_start: float,
    prefill_start: float,
    timestamps: list[float],
    encoder_seconds: float,
) -> RunTimes:
    """Convert the timestamps of one benchmark run into durations.

    `timestamps` holds the end of the prefill, followed by a timestamp for each generated token.
    """
    first, *steps = np.diff(timestamps).tolist()
    wall = timestamps[-1] - run_start + (tokenize_seconds or 0)
    prefill = timestamps[0] - prefill_start
    return RunTimes(tokenize_seconds, prefill, first, steps, wall, encoder_seconds)
