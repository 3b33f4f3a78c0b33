"""Submitting steps to the fused kernels, and collecting their results.

Between two steps the host chooses a token, reads its text and schedules. To keep the device busy
meanwhile, the runner "runs ahead": before it collects a step, it submits what will probably come
next, which is the next step or the assistant's next draft. The device guesses each sequence's token
for that. When the engine asks for the next step, the work that ran ahead is used if it began with
the right tokens. Otherwise it is forgotten.

A step that runs ahead writes one row past the cache's length, which nothing else reads.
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
    """Work submitted before the engine asked for it, and each cache's location at that time."""

    submission: Submission
    places: list[tuple[Cache, dict[int, Place]]]
    is_draft: bool


class FusedRunner:
    """Runs steps and drafts on the fused kernels, in passes of up to `MOST_TOKENS` tokens."""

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
        """Run the assistant, wait, and return its tokens. See `Drafter.draft`."""
        self._start_submitting()
        submission = self._draft(Token(cache, position, token), hidden, count)
        submission.wait()
        self._is_busy = self._is_submitting = False
        drafted: list[int] = submission.results["id"][:count].tolist()
        return drafted

    def settle(self) -> None:
        """Wait for the GPU and discard any speculative work, so other code can use the caches."""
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
        """Submit these tokens in as many passes as they need, and return the passes."""
        passes = []
        for first in range(0, len(tokens), MOST_TOKENS):
            passes.append(submission := self._next_submission())
            submission.begin(own := tokens[first : first + MOST_TOKENS])
            submission.compute(len(own))
        return passes

    def _draft(self, token: Token, hidden: NDArray[Any] | None, count: int) -> Submission:
        """Queue a draft of `count` tokens after `token`, reusing a matching one queued earlier."""
        if not (submission := self._claim([token], is_draft=True)):
            submission = self._next_submission()
            submission.begin([token], hidden=hidden, for_assistant=True)
        submission.draft_up_to(count)
        return submission

    def _claim(self, tokens: Sequence[Token], is_draft: bool) -> Submission | None:
        """Return the speculative submission if it matches these tokens, or else discard it."""
        ahead, self._ahead = self._ahead, None
        places = [(token.cache, token.cache.places) for token in tokens]
        if not ahead or ahead[1:] != (places, is_draft):
            return None
        return ahead.submission if ahead.submission.began_with(tokens) else None

    def _run_ahead(self, tokens: Sequence[Token], guesses: Sequence[Guess], drafts: int) -> None:
        """Speculatively submit the work that will probably follow the step over `tokens`.

        `drafts` is the number of the assistant's draft tokens that the step verifies. If there are
        any, another draft of that length is submitted. After a plain decode step, the next decode
        step is submitted, if the caches have room for it.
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
        """Gather the finished passes' outputs for the tokens from index `first` on."""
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
    """Wraps a device's memory, so that every operation first waits for the fused kernels.

    Otherwise the cache could be moved or freed under a step that is running ahead.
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
