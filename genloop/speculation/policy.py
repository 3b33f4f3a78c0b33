"""Choosing how many tokens to draft in each round, from measured acceptance and measured time.

A round proposes k tokens and verifies them in a step of k + 1. If each is accepted with chance p,
it yields 1 + p + ... + p^k tokens. The k with the most tokens per second is taken, which may be 0.

Recurrent state cannot be cut back to the last accepted token. So after a miss, a second step redoes
the accepted tokens together with the chosen one, and yields one more token.
"""

import math
from collections import deque
from collections.abc import Hashable
from collections.abc import Sequence as Items

from genloop.decoder.inputs import is_pending, pending_draft
from genloop.engine import timing
from genloop.engine.limits import StepLimits
from genloop.engine.sequence import Sequence
from genloop.engine.timing import StepTimes
from genloop.speculation.proposers import Proposer

_LENGTHS = (1, 2, 3, 5, 7, 15)  # Few, since each is a shape of step to measure and to capture.
LONGEST_DRAFT = _LENGTHS[-1]
_LONGEST_UNPROVEN = 3
_LEAST_GAIN = 1.03  # Over plain decoding. Less than this is within the error of the estimates.
_HOPED_COST = 0.04  # Of a plain step, for each draft token, until such a step has been measured.
_MEMORY = 0.92  # The weight that earlier evidence keeps, for each draft token that is judged.
_PROBE_SHARE = 0.01  # Of the time, that may go on trying a proposer that is not paying.
_LONGEST_PAUSE = 256


class TrackRecord:
    """How often one proposer has been right lately, and what it costs."""

    def __init__(self) -> None:
        self._accepted, self._judged = 0.6, 1.0  # A hopeful start, which two misses overturn.
        self.has_been_right = False
        self._costs: deque[float] = deque(maxlen=6)
        self.seconds_per_token = 0.0

    @property
    def acceptance(self) -> float:
        return self._accepted / self._judged

    def judge(self, draft: Items[int], actual: list[int]) -> None:
        """Tokens after a draft's first miss followed a wrong one, and so say nothing."""
        for proposed, token in zip(draft, actual, strict=False):
            self._accepted = self._accepted * _MEMORY + (proposed == token)
            self._judged = self._judged * _MEMORY + 1
            if proposed != token:
                break
            self.has_been_right = True

    def record_cost(self, seconds_per_token: float) -> None:
        """The first call is left out: it may prefill a draft model, or bind a drafter."""
        self._costs.append(seconds_per_token)
        self.seconds_per_token = min(self._costs) if len(self._costs) > 1 else 0.0


class DraftPolicy:
    """What one model has learnt of drafting, for all of its answers."""

    def __init__(self, limits: StepLimits, times: StepTimes) -> None:
        self._limits = limits
        self._times = times
        self._records: dict[Hashable, TrackRecord] = {}

    def record_of(self, proposer: Hashable) -> TrackRecord:
        """For a proposer that is about as good on one answer as on the next, such as a model."""
        return self._records.setdefault(proposer, TrackRecord())

    def longest_draft(self, position: int) -> int:
        """0 until plain steps have been timed, since every estimate is relative to them."""
        return self._limits.longest_draft(position) if self._times.seconds(1) else 0

    def best_length(self, record: TrackRecord, longest: int) -> int:
        plain = step = self._times.seconds(1) or math.inf
        best, best_gain, chance = 0, _LEAST_GAIN, record.acceptance
        if not record.has_been_right:
            longest = min(longest, _LONGEST_UNPROVEN)
        for length in sorted({min(length, longest) for length in _LENGTHS}):
            # A step that is not measured yet takes at least as long as a shorter one.
            hoped = max(step, plain * (1 + _HOPED_COST * length))
            step = self._times.seconds(1 + length) or hoped
            tokens = sum(chance**accepted for accepted in range(length + 1))
            redone = 1 - chance**length if self._limits.has_state else 0
            seconds = step * (1 + redone) + length * record.seconds_per_token
            gain = (tokens + redone) * plain / seconds
            if gain > best_gain:
                best, best_gain = length, gain
        return best

    def pause_after(self, seconds: float) -> int:
        """The tokens to decode plainly, after a probe that took so long."""
        plain = self._times.seconds(1) or math.inf
        return min(int(seconds / plain / _PROBE_SHARE), _LONGEST_PAUSE)


class Speculator:
    """Drafts for one answer, while the policy expects that to save time.

    Otherwise it probes now and then: it has one token proposed, and compares that with the token
    that the model goes on to choose. So it learns when drafts would pay again, with no longer step.
    """

    def __init__(
        self, proposer: Proposer, policy: DraftPolicy, record: TrackRecord, in_step: bool = False
    ) -> None:
        """`in_step` leaves each draft to the step that verifies it, whose time then includes it."""
        self._in_step = in_step
        self._proposer = proposer
        self._policy = policy
        self._record = record
        self._paused_until = 0
        self._last_start = 0
        self._last_proposal: Items[int] = []

    def draft(self, sequence: Sequence, room: int) -> Items[int]:
        """At most `room` tokens, for the sequence's next step to verify."""
        length = len(sequence.tokens)
        is_judged = bool(self._last_proposal)
        if is_judged:
            proposal = (
                sequence.last_draft if is_pending(self._last_proposal) else self._last_proposal
            )
            self._record.judge(proposal, sequence.tokens[self._last_start :])
            self._last_proposal = []
        is_paused = length < self._paused_until
        if is_paused and not is_judged:
            return []
        longest = min(room, self._policy.longest_draft(length - 1))
        count = self._policy.best_length(self._record, longest) if longest > 0 else 0
        if count:
            self._paused_until = 0
            self._propose(sequence, count, self._in_step)
            return self._last_proposal
        if longest > 0 and not is_paused:
            self._paused_until = length + self._policy.pause_after(self._probe(sequence))
        return []

    def rests_at(self, length: int) -> bool:
        """Whether `draft` is sure to propose nothing for a sequence of this length."""
        return length < self._paused_until and not self._last_proposal

    def _probe(self, sequence: Sequence) -> float:
        """Returns the seconds that it took."""
        started = timing.clock()
        self._propose(sequence, 1, is_left_to_step=False)
        return timing.clock() - started

    def _propose(self, sequence: Sequence, count: int, is_left_to_step: bool) -> None:
        started = timing.clock()
        self._last_start = len(sequence.tokens)
        if is_left_to_step:
            self._last_proposal = pending_draft(0 if sequence.last_hidden is None else count)
            return
        self._last_proposal = self._proposer.propose(sequence, count)
        if self._last_proposal and not self._in_step:
            self._record.record_cost((timing.clock() - started) / len(self._last_proposal))
