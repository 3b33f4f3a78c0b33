"""Running each size of step once at load, so that no request waits for a kernel to be tuned."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from genloop.decoder.fused.runner import LONGEST_STEP
from genloop.decoder.ort.experts import SampleExperts
from genloop.engine.direct import all_logits, next_logits
from genloop.engine.engine import Engine
from genloop.progress import progress_bar
from genloop.providers.device import Device
from genloop.speculation.proposers import Proposer
from genloop_models.errors import OutOfMemoryError, warn
from genloop_models.planning.plan import ExpertShape

_LONGEST_TUNED_STEP = 8192  # Longer ones use the same kernels.
_COMMON_PROMPT = 512  # Tokens. Choosing kernels for a new size would double its time.
_QUIET_SECONDS = 2  # With the results of an earlier load, it is usually over by then.
_LONGEST_WAIT = 60  # Seconds. The provider keeps its results, so the next load gets further.


def tune_kernels(engine: Engine) -> None:
    """The provider loads or tunes kernels for powers of two, and keeps its results on disk."""
    longest = min(engine.limits.chunk, _LONGEST_TUNED_STEP)
    sizes = [min(1 << power, longest) for power in range((longest - 1).bit_length() + 1)]
    if engine.is_fused:
        # The provider gets only prompts, and no short ones. The longest sizes its workspace.
        counts = range(LONGEST_STEP + 1, min(longest, _COMMON_PROMPT))
        padded = {n + more for n in counts if (more := engine.limits.prompt_padding(0, n))}
        sizes = sorted({longest, *padded} if longest > LONGEST_STEP else (), reverse=True)
    run = _run_prompt if engine.is_fused else _run
    started = time.perf_counter()
    # A device too small for a whole chunk may still serve short prompts.
    with progress_bar("Warming up kernels") as report, suppress(OutOfMemoryError):
        for done, size in enumerate(sizes, 1):
            run(engine, size)
            if time.perf_counter() - started > _QUIET_SECONDS:
                report(done, len(sizes))


def tune_step_sizes(engine: Engine, device: Device, expert_shapes: Iterable[ExpertShape]) -> None:
    """For a provider that tunes for each number of rows, and so gets steps of a few sizes only."""
    limits, fused_up_to = engine.limits, LONGEST_STEP if engine.is_fused else 0
    sizes = (size for size in limits.step_sizes if fused_up_to < size <= limits.chunk)
    jobs: list[tuple[int, Callable[[], None]]] = [(n, partial(_run, engine, n)) for n in sizes]
    for shape in expert_shapes:
        experts = SampleExperts(device, shape)
        jobs += [(rows, partial(experts.run, rows)) for rows in range(1, limits.chunk + 1)]
    started = time.perf_counter()
    with progress_bar("Warming up kernels") as report, suppress(OutOfMemoryError):
        for done, (size, job) in enumerate(sorted(jobs, key=lambda sized: sized[0]), 1):
            if time.perf_counter() - started > _LONGEST_WAIT:
                warn(
                    f"After {_LONGEST_WAIT} s, kernels are tuned for steps of under {size} tokens. "
                    "Longer ones will be slow at first, until they or a later load tune the rest."
                )
                return
            with engine.working("to tune kernels"):
                job()
            if time.perf_counter() - started > _QUIET_SECONDS:
                report(done, len(jobs))


def warm_drafter(engine: Engine, proposer: Proposer) -> None:
    """A device compiles or tunes a drafter's kernels when they first run."""
    sequence = engine.new_sequence()
    try:
        sequence.extend([0])
        next_logits(engine, sequence)
        sequence.append(0)
        proposer.propose(sequence, 1)
    finally:
        engine.release(sequence)


def _run(engine: Engine, size: int) -> None:
    sequence = engine.new_sequence()
    try:
        # The head and KV-shared layers see only the rows whose logits are wanted: first as many as
        # scoring and drafts ever want, then one.
        sequence.extend([0] * size)
        next(all_logits(engine, sequence))
    finally:
        engine.release(sequence)
    _run_prompt(engine, size)


def _run_prompt(engine: Engine, size: int) -> None:
    sequence = engine.new_sequence()
    try:
        sequence.extend([0] * size)
        sequence.start_answer_at(0)  # A prompt's step could be split for a checkpoint of state.
        next_logits(engine, sequence)
    finally:
        engine.release(sequence)
