"""One runtime's turn in gemma4.py, in a process of its own. The job's file gets the outcome."""

import json
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np

from genloop.bench.job import BenchJob
from genloop.bench.measuring import peak_resident_bytes
from genloop.bench.runtimes import TimedGenloop, TimedOga, clock
from genloop.text.passage import random_prompt

_VOCABULARY = 262_144
_GPU_MICRO_BATCH = 2048

# From a batch of prompts, to the seconds until their first tokens and those of each later step.
Answer = Callable[[list[list[int]]], tuple[float, list[float]]]


def onnx_runtime(job: dict) -> tuple[Answer, Callable[[], None]]:
    load = {"provider": job["provider"], "threads": job["threads"]}
    if job["runtime"] == "genloop" and job["provider"] == "cuda":
        load["fused_decode"] = job.get("fused_decode", True)  # So that no fallback is timed.
    settings = BenchJob(
        job["runtime"],
        job["source"],
        load,
        batch_size=job["batch"],
        generation_length=job["new_tokens"],
        max_length=1,  # OGA then allocates no more than each prompt and its answer need.
        options={"temperature": 0},
    )
    arm = TimedGenloop(settings) if job["runtime"] == "genloop" else TimedOga(settings)

    def answer(prompts: list[list[int]]) -> tuple[float, list[float]]:
        sample, _ = arm.run(prompts, None)
        return sample.prefill + sample.first_step, sample.steps

    return answer, arm.runtime.close if isinstance(arm, TimedGenloop) else lambda: None


def llama_cpp(job: dict) -> tuple[Answer, Callable[[], None]]:
    """Through its C interface, with flash attention and only a window's rows on sliding layers."""
    import llama_cpp as llama

    on_gpu, longest = job["provider"] == "cuda", max(job["lengths"])
    llama.llama_backend_init()
    loading = llama.llama_model_default_params()
    loading.n_gpu_layers = 999 if on_gpu else 0
    model = llama.llama_model_load_from_file(job["source"].encode(), loading)
    settings = llama.llama_context_default_params()
    settings.n_ctx = (longest + job["new_tokens"]) * job["batch"]
    settings.n_batch, settings.n_seq_max = longest * job["batch"], job["batch"]
    settings.n_threads = settings.n_threads_batch = job["threads"]
    settings.flash_attn_type, settings.swa_full = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED, False
    if on_gpu:
        settings.n_ubatch = _GPU_MICRO_BATCH
    if not (context := model and llama.llama_init_from_model(model, settings)):
        raise SystemExit(f"llama.cpp cannot load {job['source']}")

    batch = llama.llama_batch_init(settings.n_batch, 0, 1)
    ids, positions, counts, wanted = (
        np.ctypeslib.as_array(field, (settings.n_batch,))
        for field in (batch.token, batch.pos, batch.n_seq_id, batch.logits)
    )
    counts[:] = 1

    def lay_out(sequences: int, length: int) -> None:
        """For steps with so many tokens of each sequence, and logits after the last of each."""
        batch.n_tokens = sequences * length
        wanted[:] = np.arange(1, len(wanted) + 1) % length == 0
        for index in range(batch.n_tokens):
            batch.seq_id[index][0] = index // length

    def step() -> np.ndarray:
        if llama.llama_decode(context, batch):
            raise SystemExit("llama.cpp failed in a step")
        logits = np.ctypeslib.as_array(llama.llama_get_logits(context), (job["batch"], _VOCABULARY))
        return logits.argmax(axis=1)

    def answer(prompts: list[list[int]]) -> tuple[float, list[float]]:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        count, length = len(prompts), len(prompts[0])
        lay_out(count, length)
        ids[: count * length] = np.ravel(prompts)
        positions[: count * length] = np.tile(np.arange(length), count)
        times = [clock()]
        ids[:count] = step()
        times.append(clock())
        lay_out(count, 1)
        for position in range(length, length + job["new_tokens"] - 1):
            positions[:count] = position
            ids[:count] = step()
            times.append(clock())
        first, *steps = (end - start for start, end in pairwise(times))
        return first, steps

    return answer, lambda: llama.llama_free(context)


def _prompts(count: int, length: int) -> list[list[int]]:
    return [random_prompt(_VOCABULARY, length, seed=length + 2 * row) for row in range(count)]


def main(exchange: Path) -> None:
    job, started = json.loads(exchange.read_text()), clock()
    answer, close = (llama_cpp if job["runtime"] == "llama.cpp" else onnx_runtime)(job)
    outcome = {"load_seconds": clock() - started, "samples": {}}
    for length in job["lengths"]:
        # The warm prompt is a token shorter, so that no tuning for one length goes unseen.
        answers = (answer(_prompts(job["batch"], length - less)) for less in (0, 1))
        outcome["samples"][length] = [{"first": first, "steps": steps} for first, steps in answers]
    close()
    exchange.write_text(json.dumps(outcome | {"peak_host_bytes": peak_resident_bytes()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
