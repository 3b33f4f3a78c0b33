"""Runs warm-up steps while a model loads, so that no request waits for a kernel to be tuned."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from genloop.decoder.inputs import MAX_FUSED_STEP_TOKENS
from genloop.engine.direct import all_logits, next_logits
from genloop.engine.engine import Engine
from genloop.engine.sequence import Sequence
from genloop.progress import progress_bar
from genloop.providers.device import Device, SessionConfig
from genloop.speculation.proposers import Proposer
from genloop_models.errors import OutOfMemoryError, warn
from genloop_models.package.weights import SerialisedGraph
from genloop_models.planning.plan import ExpertShape, Plan
from genloop_models.store.memos import memoise_on_disk

_LONGEST_TUNED_STEP = 8192  # Longer ones use the same kernels.
# Below this length, a prefill takes twice as long if the provider must first choose its kernels.
_SHORT_PROMPT_TOKENS = 512
# The delay before a progress bar appears. A warm-up with cached tuning results usually ends sooner.
_QUIET_SECONDS = 2
_MAX_TUNING_SECONDS = 60  # The provider keeps its results, so the next load gets further.


class MoeWarmupGraph:
    """A tiny mixture-of-experts ONNX graph, run to make the provider autotune its expert kernels.

    The provider tunes separately for each number of tokens that an expert receives. In the real
    model, the router decides that number. This graph has two experts of the real model's shape, and
    lets the caller choose the number.
    """

    def __init__(self, device: Device, shape: ExpertShape) -> None:
        def build() -> bytes:
            from genloop_models.planning.helper_graphs import build_moe_tuning_graph

            return build_moe_tuning_graph(shape)

        content = memoise_on_disk(f"two experts {shape}", build)
        self._session = device.create_session(
            SerialisedGraph("a helper graph", content, ".", 0, False), SessionConfig(1)
        )
        self._width = shape.width

    def run(self, num_tokens: int) -> None:
        """Route `num_tokens` dummy tokens to one expert, to autotune its matmuls for that size."""
        # The provider uses a different kernel for a one-token input. To avoid that kernel, add an
        # extra token, routed to the second expert.
        scores = np.array([[1, 0]] * num_tokens + [[0, 1]], np.float16)
        x = np.zeros((1, num_tokens + 1, self._width), np.float16)
        self._session.run(None, {"x": x, "scores": scores})


def warm_kernels(engine: Engine, device: Device, plan: Plan) -> None:
    """Run any warm-up steps that this provider needs to load or tune its kernels."""
    if device.provider.capabilities.pads_steps:
        if engine.limits.step_sizes and plan.precision.startswith("int"):
            _tune_step_sizes(engine, device, plan.expert_shapes)
    elif engine.is_fused or plan.programs["decoder"].tuned_matmuls:
        tune_kernels(engine)


def tune_kernels(engine: Engine) -> None:
    """Run dummy prompts of several lengths, so that the provider loads or tunes its kernels.

    The provider stores its tuning results on disk, so later loads are quicker.
    """
    longest = min(engine.limits.chunk_size, _LONGEST_TUNED_STEP)
    # The provider autotunes for lengths that are powers of two.
    sizes = [min(1 << power, longest) for power in range((longest - 1).bit_length() + 1)]
    if engine.is_fused:
        # genloop's fused kernels run all steps of up to MAX_FUSED_STEP_TOKENS, so the provider
        # sees only longer ones, padded to round lengths such as 64 or 128. Warm up the short
        # padded lengths, and also `longest`, to make the provider allocate its full workspace.
        counts = range(MAX_FUSED_STEP_TOKENS + 1, min(longest, _SHORT_PROMPT_TOKENS))
        padded = {n + more for n in counts if (more := engine.limits.prompt_padding(0, n))}
        sizes = sorted({longest, *padded} if longest > MAX_FUSED_STEP_TOKENS else (), reverse=True)
    run = _run_prompt if engine.is_fused else _run_warmup_steps
    started = time.perf_counter()
    # A device too small for a whole chunk may still serve short prompts.
    with progress_bar("Warming up kernels") as report, suppress(OutOfMemoryError):
        for done, size in enumerate(sizes, 1):
            run(engine, size)
            if time.perf_counter() - started > _QUIET_SECONDS:
                report(done, len(sizes))


def _tune_step_sizes(engine: Engine, device: Device, expert_shapes: Iterable[ExpertShape]) -> None:
    """Autotune the provider's kernels by running dummy forward passes of various token counts.

    For a mixture-of-experts model, also tune the expert kernels for each of `expert_shapes`. If
    tuning exceeds a time limit, stop with a warning.
    """
    limits, fused_up_to = engine.limits, MAX_FUSED_STEP_TOKENS if engine.is_fused else 0
    # This provider's steps are padded to a few fixed token counts, so only those need tuning.
    sizes = (size for size in limits.step_sizes if fused_up_to < size <= limits.chunk_size)
    jobs: list[tuple[int, Callable[[], None]]] = [
        (n, partial(_run_warmup_steps, engine, n)) for n in sizes
    ]
    # Padding does not fix how many tokens are routed to an expert, so every count is tuned.
    for shape in expert_shapes:
        experts = MoeWarmupGraph(device, shape)
        jobs += [(rows, partial(experts.run, rows)) for rows in range(1, limits.chunk_size + 1)]
    started = time.perf_counter()
    with progress_bar("Warming up kernels") as report, suppress(OutOfMemoryError):
        for done, (size, job) in enumerate(sorted(jobs, key=lambda sized: sized[0]), 1):
            if time.perf_counter() - started > _MAX_TUNING_SECONDS:
                warn(
                    f"After {_MAX_TUNING_SECONDS} s, kernels are tuned for steps of under {size} "
                    "tokens. Longer ones will be slow at first, until they or a later load tune "
                    "the rest."
                )
                return
            with engine.locked("to tune kernels"):
                job()
            if time.perf_counter() - started > _QUIET_SECONDS:
                report(done, len(jobs))


def warm_drafter(engine: Engine, proposer: Proposer) -> None:
    """Draft one token, so that the draft model's kernels are ready before the first request."""
    with _dummy_prompt(engine, 1) as sequence:
        next_logits(engine, sequence)
        sequence.append(0)
        proposer.propose(sequence, 1)


def _run_warmup_steps(engine: Engine, num_tokens: int) -> None:
    """Run two warm-up steps of `num_tokens` tokens each.

    The first step computes logits for every token, and the second only for the last token.
    """
    # The LM head and the KV-shared layers run only at positions that need logits. The two steps
    # therefore warm up those layers with different shapes.
    with _dummy_prompt(engine, num_tokens) as sequence:
        next(all_logits(engine, sequence))
    _run_prompt(engine, num_tokens)


def _run_prompt(engine: Engine, num_tokens: int) -> None:
    with _dummy_prompt(engine, num_tokens) as sequence:
        # The engine may split a prompt's prefill in two, to snapshot the recurrent state. Mark the
        # tokens as not being a prompt, so that they run as one step.
        sequence.set_prompt_length(0)
        next_logits(engine, sequence)


@contextmanager
def _dummy_prompt(engine: Engine, length: int) -> Iterator[Sequence]:
    sequence = engine.new_sequence()
    try:
        sequence.extend([0] * length)
        yield sequence
    finally:
        engine.release(sequence)
