"""Submits steps to the fused GPU kernels, and collects the results.

Between two steps, the host samples a token, detokenizes it and schedules the next step. To keep the
GPU busy meanwhile, the runner "runs ahead": the GPU guesses which token the host will sample, and
starts the next decode step (or the next speculative draft) from that guess. The early results are
used if the guess was right for every sequence, and are discarded otherwise.

A wrong guess does no harm to the KV cache. The guessed token's keys and values go just past the
cache's current length, where no other step reads them.
"""

import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.fused.model import FusedModel
from genloop.decoder.fused.submission import InputToken, Submission
from genloop.decoder.inputs import MAX_FUSED_STEP_TOKENS, ForwardBatch, GpuSamplingParams
from genloop.decoder.prediction import Logits, Prediction, StepOutputs
from genloop.kernels.structs import MAX_PASS_TOKENS
from genloop_kv import Buffer, Memory, RowLocation, SequenceCache, StridedRows
from genloop_models.planning.plan import OutputRole

# Besides its forward passes, a call may submit a draft and work that runs ahead. The work that the
# previous call queued ahead may also still be running.
_EXTRA_SUBMISSIONS = 3


class _RunAhead(NamedTuple):
    """A decode step or draft that was queued on the GPU before the engine asked for it."""

    submission: Submission
    cache_locations: list[tuple[SequenceCache, dict[int, RowLocation]]]  # When it was queued.
    is_draft: bool


class FusedRunner:
    """Runs model steps and speculative drafts on genloop's fused GPU kernels.

    A step with more than `MAX_PASS_TOKENS` tokens is split into several forward passes.
    """

    def __init__(self, model: FusedModel, vocab_size: int, lock: threading.RLock) -> None:
        self.model, self._vocab_size, self._lock = model, vocab_size, lock
        self._submissions = deque[Submission]()  # The least recently used is first.
        self._reserve_submissions(MAX_FUSED_STEP_TOKENS)
        self._staging = model.gpu.allocate_pinned(model.logits_bytes)
        self._idle = model.gpu.new_event()
        self._ahead: _RunAhead | None = None
        self._is_busy = False  # Something may be running.
        # True during a call. If it is already true when a call starts, the last was interrupted.
        self._is_submitting = False

    def run(self, step: ForwardBatch, num_cached: int = 0) -> list[Prediction]:
        """Run the model on a batch of new tokens, and return the requested predictions.

        If onnxruntime has already prefilled each sequence's first `num_cached` tokens of `step`
        into the KV cache, only the remaining tokens are run.
        """
        self._reserve_submissions(step.tokens[:, num_cached:].size)
        self._start_submitting()
        tokens = [
            InputToken(cache, cache.length + offset, id_)
            for cache, ids in zip(step.caches, step.tokens[:, num_cached:].tolist(), strict=True)
            for offset, id_ in enumerate(ids, num_cached)
        ]
        num_drafts = sum(token.id < 0 for token in tokens)
        hidden = step.target_hidden
        drafting = [self._submit_draft(tokens[0], hidden, num_drafts)] if num_drafts else []
        claimed = self._claim_run_ahead(tokens, is_draft=False)
        passes = [claimed] if claimed else self._submit(tokens)
        if step.gpu_sampling and len(passes) == 1:
            self._run_ahead(tokens, step.gpu_sampling, num_drafts)
        seconds = sum(submission.wait() for submission in (*drafting, *passes))
        self._is_busy, self._is_submitting = self._ahead is not None, False
        num_rows = len(step.caches) * step.num_logits
        outputs = self._collect(passes, len(tokens) - num_rows)
        outputs.device_seconds = seconds
        return [Prediction(outputs, row) for row in range(num_rows)]

    def draft(
        self, cache: SequenceCache, position: int, token: int, hidden: NDArray[Any], num_drafts: int
    ) -> list[int]:
        """Return `num_drafts` tokens from Gemma's assistant draft model, waiting for the GPU.

        The draft continues after `token`, which is at `position`. `hidden` is the target model's
        hidden state from which `token` was sampled.
        """
        self._start_submitting()
        submission = self._submit_draft(InputToken(cache, position, token), hidden, num_drafts)
        submission.wait()
        self._is_busy = self._is_submitting = False
        drafted: list[int] = submission.results["id"][:num_drafts].tolist()
        return drafted

    def synchronize(self) -> None:
        """Wait until the GPU is idle, so that other code can safely use the KV caches."""
        self._ahead = None  # Discard any step that was started early.
        if self._is_busy:
            self.model.gpu.record_event(self._idle)
            self.model.gpu.wait(self._idle)
            self._is_busy = False
        for submission in self._submissions:
            submission.blocks = []

    def _reserve_submissions(self, num_tokens: int) -> None:
        while len(self._submissions) < -(-num_tokens // MAX_PASS_TOKENS) + _EXTRA_SUBMISSIONS:
            self._submissions.appendleft(Submission(self.model))

    def _next_submission(self) -> Submission:
        self._submissions.rotate(-1)
        return self._submissions[-1]

    def _start_submitting(self) -> None:
        if self._is_submitting:
            self.synchronize()
        self._is_busy = self._is_submitting = True

    def _submit(self, tokens: Sequence[InputToken]) -> list[Submission]:
        """Split `tokens` into chunks, and queue one forward pass on the GPU for each chunk."""
        passes = []
        for first in range(0, len(tokens), MAX_PASS_TOKENS):
            passes.append(submission := self._next_submission())
            submission.launch_setup(own := tokens[first : first + MAX_PASS_TOKENS])
            submission.launch_forward(len(own))
        return passes

    def _submit_draft(
        self, token: InputToken, hidden: NDArray[Any] | None, num_drafts: int
    ) -> Submission:
        """Queue the draft model on the GPU, to propose `num_drafts` tokens that follow `token`.

        `hidden` is the target model's hidden state from which `token` was sampled.
        """
        if not (submission := self._claim_run_ahead([token], is_draft=True)):
            submission = self._next_submission()
            submission.launch_setup([token], hidden=hidden, for_assistant=True)
        submission.draft_up_to(num_drafts)
        return submission

    def _claim_run_ahead(self, tokens: Sequence[InputToken], is_draft: bool) -> Submission | None:
        """Return the forward pass that is already queued for `tokens`, or None if there is none.

        `_run_ahead` may have queued a pass early, on tokens that the GPU guessed. That pass is
        usable only if the guess equals `tokens` and no KV cache has moved since. `is_draft` says
        whether the caller wants a pass of the draft model or of the target model.
        """
        ahead, self._ahead = self._ahead, None
        places = [(token.cache, token.cache.locations) for token in tokens]
        if not ahead or ahead[1:] != (places, is_draft):
            return None
        return ahead.submission if ahead.submission.matches_input(tokens) else None

    def _run_ahead(
        self, tokens: Sequence[InputToken], sampling: Sequence[GpuSamplingParams], num_drafts: int
    ) -> None:
        """Queue the next step early, so that the GPU stays busy while the host samples.

        The GPU guesses the next tokens by imitating the host's sampler, with each sequence's
        `sampling` settings. If the host picks different tokens, the early step is discarded.
        `tokens` is the current step's input, including `num_drafts` speculative tokens.
        """
        tokens_per_sequence = len(tokens) // len(sampling)
        last = tokens[tokens_per_sequence - 1 :: tokens_per_sequence]
        has_room = all(
            position + 1 - place.start < place.pitch
            for cache, position, _ in last
            for place in cache.locations.values()
        )
        # After verifying a draft, run the draft model again. After a decode step, decode again.
        if num_drafts or (tokens_per_sequence == 1 and has_room):
            submission = self._next_submission()
            submission.launch_setup(
                last, sampling, tokens_per_sequence, for_assistant=bool(num_drafts)
            )
            if num_drafts:
                submission.draft_up_to(num_drafts)
            else:
                submission.launch_forward(len(last))
            places = [(token.cache, dict(token.cache.locations)) for token in last]
            self._ahead = _RunAhead(submission, places, bool(num_drafts))

    def _collect(self, passes: Sequence[Submission], first_wanted: int) -> StepOutputs:
        """Concatenate the outputs of forward passes, starting from token index `first_wanted`."""
        results = np.concatenate([own.results[: own.num_tokens] for own in passes])
        wanted = results[first_wanted:]
        others: dict[OutputRole, NDArray[Any]] = {
            "candidate_ids": wanted["ids"],
            "candidate_logits": wanted["logits"],
            "logit_sum": wanted["logits"][:, :1],  # A NaN would be the first candidate.
        }
        if self.model.outputs_hidden:
            hidden = np.concatenate([own.hidden[: own.num_tokens] for own in passes])
            others["hidden"] = hidden[first_wanted:]

        def read_logits() -> Logits:
            starts = (max(first_wanted - MAX_PASS_TOKENS * i, 0) for i in range(len(passes)))
            with self._lock:
                parts = [
                    own.read_logits(start, self._vocab_size, self._staging)
                    for own, start in zip(passes, starts, strict=True)
                    if start < own.num_tokens
                ]
            return parts[0] if len(parts) == 1 else np.concatenate(parts)

        outputs = StepOutputs(read_logits, others)
        outputs.candidate_counts = wanted["num_candidates"].tolist()
        outputs.input_ids = results["id"].tolist()
        for submission in passes:
            submission.unread_outputs = weakref.ref(outputs)
        return outputs


class SynchronizingMemory:
    """Wraps a KV cache allocator, and waits for the GPU before each call to the allocator.

    genloop's fused GPU kernels can still be running after a decode step has returned. Without the
    wait, the host could move or free a KV cache that a kernel is using.
    """

    def __init__(self, memory: Memory, runner: FusedRunner) -> None:
        self._memory = memory
        self._runner = weakref.ref(runner)

    def allocate(self, num_rows: int, width: int, dtype: str, zeroed: bool = False) -> Buffer:
        self._synchronize()
        return self._memory.allocate(num_rows, width, dtype, zeroed)

    def copy(
        self, source: StridedRows, destination: StridedRows, rows_per_run: int, num_runs: int
    ) -> None:
        self._synchronize()
        self._memory.copy(source, destination, rows_per_run, num_runs)

    def read(self, buffer: Buffer) -> NDArray[Any]:
        self._synchronize()
        return self._memory.read(buffer)

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        self._synchronize()
        self._memory.write(buffer, values)

    def free_bytes(self) -> int | None:
        self._synchronize()  # This frees cache blocks that only a finished step still holds.
        return self._memory.free_bytes()

    def _synchronize(self) -> None:
        if runner := self._runner():
            runner.synchronize()
