"""Submits steps to the fused GPU kernels, and collects the results.

Between two steps, the host samples a token, detokenizes it and schedules the next step. To keep the
GPU busy meanwhile, the runner "runs ahead". Before collecting a step's results, the runner submits
what will probably come next: either the next decode step, or the next draft of Gemma's assistant
draft model. The GPU guesses which token the host will sample for each sequence. If the guesses turn
out to be right, the early results are used. Otherwise they are discarded.

A step that runs ahead writes one row past the KV cache's length. Nothing else reads that row.
"""

import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.fused.model import FusedModel
from genloop.decoder.fused.submission import Submission, Token
from genloop.decoder.inputs import LONGEST_FUSED_STEP, ForwardBatch, Guess
from genloop.decoder.prediction import Logits, Prediction, StepOutputs
from genloop.kernels.records import MOST_TOKENS
from genloop_kv import Buffer, Cache, Memory, Place, Rows
from genloop_models.planning.plan import OutputRole

# Besides its passes, a forward call may submit a draft and work that runs ahead. The previous
# call's may also still be running.
_EXTRA_SUBMISSIONS = 3


class _Ahead(NamedTuple):
    """A decode step or draft that was queued on the GPU before the engine asked for it.

    `places` records where each KV cache was in memory at that time.
    """

    submission: Submission
    places: list[tuple[Cache, dict[int, Place]]]
    is_draft: bool


class FusedRunner:
    """Runs model steps and speculative drafts on genloop's fused GPU kernels.

    A long step is split into forward passes of up to `MOST_TOKENS` tokens each.
    """

    def __init__(self, model: FusedModel, vocab_size: int, lock: threading.RLock) -> None:
        self.model, self._vocab_size, self._lock = model, vocab_size, lock
        self._all = deque[Submission]()  # The least recently used is first.
        self._have_submissions_for(LONGEST_FUSED_STEP)
        self._staging = model.gpu.allocate_pinned(model.logits_bytes)
        self._idle = model.gpu.new_event()
        self._ahead: _Ahead | None = None
        self._is_busy = False  # Something may be running.
        # If it is set at the start of a call, the last call was interrupted.
        self._is_submitting = False

    def run(self, step: ForwardBatch, skipped: int = 0) -> list[Prediction]:
        """Run a step and return its predictions. The first `skipped` tokens are already cached."""
        self._have_submissions_for(step.tokens[:, skipped:].size)
        self._start_submitting()
        tokens = [
            Token(cache, cache.length + offset, id_)
            for cache, ids in zip(step.caches, step.tokens[:, skipped:].tolist(), strict=True)
            for offset, id_ in enumerate(ids, skipped)
        ]
        drafts = sum(token.id < 0 for token in tokens)
        drafting = [self._draft(tokens[0], step.target_hidden, drafts)] if drafts else []
        claimed = self._claim(tokens, is_draft=False)
        passes = [claimed] if claimed else self._submit(tokens)
        if step.guesses and len(passes) == 1:
            self._run_ahead(tokens, step.guesses, drafts)
        seconds = sum(submission.wait() for submission in (*drafting, *passes))
        self._is_busy, self._is_submitting = self._ahead is not None, False
        wanted = len(step.caches) * step.num_logits
        outputs = self._collect(passes, len(tokens) - wanted)
        outputs.seconds = seconds
        return [Prediction(outputs, row) for row in range(wanted)]

    def draft(
        self, cache: Cache, position: int, token: int, hidden: NDArray[Any], count: int
    ) -> list[int]:
        """Return `count` tokens from Gemma's assistant draft model, waiting for the GPU.

        The draft continues after `token`, which is at `position`. `hidden` is the target model's
        hidden state from which `token` was sampled.
        """
        self._start_submitting()
        submission = self._draft(Token(cache, position, token), hidden, count)
        submission.wait()
        self._is_busy = self._is_submitting = False
        drafted: list[int] = submission.results["id"][:count].tolist()
        return drafted

    def settle(self) -> None:
        """Wait until the GPU is idle, so that other code can safely use the KV caches.

        Any step or draft that was queued ahead of time is discarded.
        """
        self._ahead = None
        if self._is_busy:
            self.model.gpu.mark(self._idle)
            self.model.gpu.wait(self._idle)
            self._is_busy = False
        for submission in self._all:
            submission.blocks = []

    def _have_submissions_for(self, tokens: int) -> None:
        while len(self._all) < -(-tokens // MOST_TOKENS) + _EXTRA_SUBMISSIONS:
            self._all.appendleft(Submission(self.model))

    def _next_submission(self) -> Submission:
        self._all.rotate(-1)
        return self._all[-1]

    def _start_submitting(self) -> None:
        if self._is_submitting:
            self.settle()
        self._is_busy = self._is_submitting = True

    def _submit(self, tokens: Sequence[Token]) -> list[Submission]:
        """Queue forward passes for these tokens, with up to `MOST_TOKENS` tokens in each.

        Return a `Submission` for each forward pass, to wait on and read results from.
        """
        passes = []
        for first in range(0, len(tokens), MOST_TOKENS):
            passes.append(submission := self._next_submission())
            submission.begin(own := tokens[first : first + MOST_TOKENS])
            submission.compute(len(own))
        return passes

    def _draft(self, token: Token, hidden: NDArray[Any] | None, count: int) -> Submission:
        """Queue the draft model's steps for `count` tokens that follow `token`.

        `hidden` is the target model's hidden state from which `token` was sampled. If a matching
        draft was already queued ahead of time, that draft is reused.
        """
        if not (submission := self._claim([token], is_draft=True)):
            submission = self._next_submission()
            submission.begin([token], hidden=hidden, for_assistant=True)
        submission.draft_up_to(count)
        return submission

    def _claim(self, tokens: Sequence[Token], is_draft: bool) -> Submission | None:
        """Return the forward pass that was queued ahead of time, if its input matches `tokens`.

        Otherwise discard that forward pass and return None. `is_draft` says that the caller wants a
        run of the draft model rather than of the target model.
        """
        ahead, self._ahead = self._ahead, None
        places = [(token.cache, token.cache.places) for token in tokens]
        if not ahead or ahead[1:] != (places, is_draft):
            return None
        return ahead.submission if ahead.submission.began_with(tokens) else None

    def _run_ahead(self, tokens: Sequence[Token], guesses: Sequence[Guess], drafts: int) -> None:
        """Queue the work that the engine is likely to ask for next, so the GPU starts early.

        The current step runs on `tokens`, of which `drafts` are draft tokens. If there are any, the
        draft model is queued to propose as many again. Otherwise the next decode step is queued, if
        the KV caches have room. The GPU samples that work's first token itself, with each
        sequence's sampling settings from `guesses`.
        """
        each = len(tokens) // len(guesses)
        last = tokens[each - 1 :: each]
        has_room = all(
            position + 1 - place.start < place.pitch
            for cache, position, _ in last
            for place in cache.places.values()
        )
        if drafts or (each == 1 and has_room):
            submission = self._next_submission()
            submission.begin(last, guesses, each, for_assistant=bool(drafts))
            if drafts:
                submission.draft_up_to(drafts)
            else:
                submission.compute(len(last))
            places = [(token.cache, dict(token.cache.places)) for token in last]
            self._ahead = _Ahead(submission, places, bool(drafts))

    def _collect(self, passes: Sequence[Submission], first: int) -> StepOutputs:
        """Combine the outputs of a step's finished forward passes.

        `first` is the index, within the step, of the first token whose outputs are wanted.
        """
        results = np.concatenate([own.results[: own.count] for own in passes])
        wanted = results[first:]
        others: dict[OutputRole, NDArray[Any]] = {
            "candidate_ids": wanted["ids"],
            "candidate_logits": wanted["logits"],
            "logit_sum": wanted["logits"][:, :1],  # A NaN would be the first candidate.
        }
        if self.model.gives_hidden:
            others["hidden"] = np.concatenate([own.hidden[: own.count] for own in passes])[first:]

        def read_logits() -> Logits:
            starts = (max(first - MOST_TOKENS * index, 0) for index in range(len(passes)))
            with self._lock:
                parts = [
                    own.logits(start, self._vocab_size, self._staging)
                    for own, start in zip(passes, starts, strict=True)
                    if start < own.count
                ]
            return parts[0] if len(parts) == 1 else np.concatenate(parts)

        outputs = StepOutputs(read_logits, others)
        outputs.candidate_counts, outputs.tokens = wanted["found"].tolist(), results["id"].tolist()
        for submission in passes:
            submission.unread = weakref.ref(outputs)
        return outputs


class SettlingMemory:
    """A wrapper for device memory that waits for the fused kernels before every operation.

    Otherwise a KV cache could be moved or freed while the GPU is still using it for a step that was
    queued ahead of time.
    """

    def __init__(self, memory: Memory, runner: FusedRunner) -> None:
        self._memory = memory
        self._runner = weakref.ref(runner)

    def allocate(self, rows: int, width: int, dtype: str, zeroed: bool = False) -> Buffer:
        self._settle()
        return self._memory.allocate(rows, width, dtype, zeroed)

    def copy(self, source: Rows, target: Rows, count: int, runs: int) -> None:
        self._settle()
        self._memory.copy(source, target, count, runs)

    def read(self, buffer: Buffer) -> NDArray[Any]:
        self._settle()
        return self._memory.read(buffer)

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        self._settle()
        self._memory.write(buffer, values)

    def free_bytes(self) -> int | None:
        self._settle()  # Blocks that only a finished step still holds are then freed.
        return self._memory.free_bytes()

    def _settle(self) -> None:
        if runner := self._runner():
            runner.settle()
