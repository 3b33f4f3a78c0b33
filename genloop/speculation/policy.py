"""Chooses how many tokens to draft in each round, from measured acceptance rates and times.

A round drafts k tokens and verifies them in one step of k + 1 tokens. If each is accepted with
probability p, the round yields 1 + p + ... + p^k tokens on average. The policy picks the k that
gives the most tokens per second. With k = 0, nothing is drafted.

A rejection costs more in a model with recurrent layers, which cannot remove just the rejected
tokens from their state. The model must restore its state from before the round, and run the
accepted tokens again in an extra step.
"""

import math
from collections import deque
from collections.abc import Hashable
from collections.abc import Sequence as Items

from genloop.decoder.inputs import is_pending_draft, pending_draft
from genloop.engine import timing
from genloop.engine.limits import StepLimits
from genloop.engine.sequence import Sequence
from genloop.engine.timing import StepTimes
from genloop.speculation.proposers import Proposer

_DRAFT_LENGTHS = (1, 2, 3, 5, 7, 15)  # Few, since each is a step shape to time and to capture.
LONGEST_DRAFT = _DRAFT_LENGTHS[-1]
_LONGEST_UNTIL_ACCEPTED = 3
# The least speed-up worth drafting for. A smaller one is within the estimates' error.
_MIN_SPEEDUP = 1.03
_ASSUMED_TOKEN_COST = 0.04  # Of a draft token, in plain steps, until its step size is timed.
_ACCEPTANCE_DECAY = 0.92  # The decay of the acceptance counts, for each draft token that is judged.
_PROBE_SHARE = 0.01  # The share of the time that may go on probing a proposer that does not pay.
_LONGEST_PAUSE = 256


class DraftStats:
    """The recent acceptance rate and per-token drafting time of one proposer."""

    def __init__(self) -> None:
        self._accepted, self._judged = 0.6, 1.0  # A hopeful start, which two misses overturn.
        self.has_accepted_any = False
        self._costs: deque[float] = deque(maxlen=6)
        self.seconds_per_token = 0.0

    @property
    def acceptance_rate(self) -> float:
        return self._accepted / self._judged

    def record_acceptance(self, draft: Items[int], actual: list[int]) -> None:
        """Update the acceptance rate by comparing a draft with the tokens actually generated.

        Draft tokens after the first mismatch are ignored, since they follow a wrong token.
        """
        for proposed, token in zip(draft, actual, strict=False):
            self._accepted = self._accepted * _ACCEPTANCE_DECAY + (proposed == token)
            self._judged = self._judged * _ACCEPTANCE_DECAY + 1
            if proposed != token:
                break
            self.has_accepted_any = True

    def record_cost(self, seconds_per_token: float) -> None:
        """Record how long one token took to draft. The fastest recent time becomes the estimate."""
        self._costs.append(seconds_per_token)
        # The first time may include one-off work, such as a draft model's prefill. Used alone, it
        # could switch drafting off, so the estimate stays 0 until there is a second.
        self.seconds_per_token = min(self._costs) if len(self._costs) > 1 else 0.0


class DraftPolicy:
    """Chooses draft lengths for a model's requests, from step times and acceptance rates."""

    def __init__(self, limits: StepLimits, times: StepTimes) -> None:
        self._limits = limits
        self._times = times
        self._stats: dict[Hashable, DraftStats] = {}

    def stats_for(self, proposer: Proposer) -> DraftStats:
        """Return the record that tracks a proposer's acceptance rate and drafting time.

        Most proposers share one record across requests. A proposer whose `stats_key` is None, such
        as n-gram lookup, gets a fresh record that the caller must keep.
        """
        key = proposer.stats_key
        return DraftStats() if key is None else self._stats.setdefault(key, DraftStats())

    def longest_draft(self, position: int) -> int:
        """Return the most tokens that may be drafted after the token at `position`.

        A draft must fit in the context. The result is 0 until a decode step without a draft has
        been timed, because that time is the baseline for judging whether drafts help.
        """
        return self._limits.longest_draft(position) if self._times.best_seconds(1) else 0

    def best_length(self, stats: DraftStats, max_drafts: int) -> int:
        """Return the draft length, from 0 to `max_drafts`, that should decode fastest."""
        plain = step = self._times.best_seconds(1) or math.inf
        best, best_gain, chance = 0, _MIN_SPEEDUP, stats.acceptance_rate
        if not stats.has_accepted_any:
            max_drafts = min(max_drafts, _LONGEST_UNTIL_ACCEPTED)
        for length in sorted({min(length, max_drafts) for length in _DRAFT_LENGTHS}):
            # A step that is not measured yet takes at least as long as a shorter one.
            hoped = max(step, plain * (1 + _ASSUMED_TOKEN_COST * length))
            step = self._times.best_seconds(1 + length) or hoped
            tokens = sum(chance**accepted for accepted in range(length + 1))
            # The chance that a recurrent model needs an extra step, after a rejection. That step
            # takes time, but also yields one new token.
            redone = 1 - chance**length if self._limits.has_recurrent_state else 0
            seconds = step * (1 + redone) + length * stats.seconds_per_token
            gain = (tokens + redone) * plain / seconds
            if gain > best_gain:
                best, best_gain = length, gain
        return best

    def tokens_until_probe(self, probe_seconds: float) -> int:
        """Return how many tokens to decode without speculation before trying a draft again.

        That trial, or "probe", drafts one token to see whether speculation would now help, and
        takes `probe_seconds`. A slower probe gets a longer pause, so that probing takes little of
        the total time.
        """
        plain = self._times.best_seconds(1) or math.inf
        return min(int(probe_seconds / plain / _PROBE_SHARE), _LONGEST_PAUSE)


class Speculator:
    """Supplies the speculative drafts for one request, and pauses when they bring no speed-up.

    During a pause, it occasionally drafts one trial token (a "probe") to see whether drafting
    should resume. The model does not verify a probe: the probe is just compared with the next token
    that the model generates.
    """

    def __init__(self, proposer: Proposer, policy: DraftPolicy) -> None:
        self.proposer_key = proposer.stats_key  # Equal for requests that share a source of drafts.
        self._base_proposer = proposer.for_request()
        self._policy = policy

    def restart(self, sequence: Sequence) -> None:
        """Reset the drafting state for `sequence`.

        Call this before the first draft, and whenever the sequence is rewound to fewer tokens.
        There is no need to call it after a rejected draft.
        """
        self._proposer = self._base_proposer.for_sequence(sequence)
        self._drafts_in_step = self._proposer.drafts_in_step
        self._stats = self._policy.stats_for(self._proposer)
        self._paused_until = 0  # The sequence's length at which the next probe is due.
        self._last_start = 0  # The position of the last proposal's first token.
        self._last_proposal: Items[int] = []  # Kept until it is compared with the chosen tokens.

    def draft(self, sequence: Sequence, max_drafts: int) -> Items[int]:
        """Return a draft of up to `max_drafts` tokens for the next step to verify.

        This first updates the acceptance rate with the outcome of the previous draft.
        """
        length = len(sequence.tokens)
        is_judged = bool(self._last_proposal)
        if is_judged:
            was_pending = is_pending_draft(self._last_proposal)
            proposal = sequence.last_draft if was_pending else self._last_proposal
            self._stats.record_acceptance(proposal, sequence.tokens[self._last_start :])
            self._last_proposal = []
        is_paused = length < self._paused_until
        if is_paused and not is_judged:
            return []
        longest = min(max_drafts, self._policy.longest_draft(length - 1))
        count = self._policy.best_length(self._stats, longest) if longest > 0 else 0
        if count:
            self._paused_until = 0
            self._propose(sequence, count, self._drafts_in_step)
            return self._last_proposal
        if longest > 0 and not is_paused:
            self._paused_until = length + self._policy.tokens_until_probe(self._probe(sequence))
        return []

    def is_paused_at(self, length: int) -> bool:
        """Return True if no draft will be proposed when the sequence has `length` tokens.

        Drafting pauses for a set number of tokens whenever it brings no speed-up. False means only
        that there may be a draft.
        """
        # A probe that has not been checked yet could end the pause early.
        return length < self._paused_until and not self._last_proposal

    def _probe(self, sequence: Sequence) -> float:
        """Draft one trial token while speculation is paused, and return the seconds that took.

        The next call of `draft` compares the trial token with the token that the model generated.
        A match raises the acceptance rate, which may end the pause.
        """
        started = timing.clock()
        self._propose(sequence, 1, drafts_in_step=False)
        return timing.clock() - started

    def _propose(self, sequence: Sequence, num_drafts: int, drafts_in_step: bool) -> None:
        """Draft `num_drafts` tokens, and store them in `_last_proposal`.

        If `drafts_in_step` is true, the GPU will do the drafting itself during the next decode
        step, so only placeholder token ids are stored.
        """
        started = timing.clock()
        self._last_start = len(sequence.tokens)
        if drafts_in_step:
            self._last_proposal = pending_draft(0 if sequence.last_hidden is None else num_drafts)
            return
        self._last_proposal = self._proposer.propose(sequence, num_drafts)
        if self._last_proposal and not self._drafts_in_step:
            self._stats.record_cost((timing.clock() - started) / len(self._last_proposal))
