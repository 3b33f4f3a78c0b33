"""Proposers, which are the sources of draft tokens for speculative decoding.

A proposer guesses the next few tokens (a draft), and the target model verifies the draft in one
step. Every token is still sampled from the target model's own logits, so drafts save steps without
changing the output.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Hashable
from collections.abc import Sequence as Items
from contextlib import suppress

import numpy as np

from genloop.decoder.decoder import Decoder
from genloop.engine.direct import compute_pending
from genloop.engine.engine import Engine
from genloop.engine.limits import LONGEST_DRAFT
from genloop.engine.sequence import Sequence, common_prefix_length
from genloop.sampling.draw import greedy_token
from genloop_kv import SequenceCache
from genloop_models.errors import GenloopError, OutOfMemoryError

logger = logging.getLogger("genloop")

_NGRAM_SIZE = 3


class Proposer(ABC):
    """A source of draft tokens. By default, all of a model's requests share one proposer."""

    @abstractmethod
    def propose(self, sequence: Sequence, num_drafts: int) -> Items[int]:
        """Return up to `num_drafts` tokens that are likely to follow the sequence's tokens."""

    @property
    def stats_key(self) -> Hashable:
        """Return the key under which this proposer's acceptance rate and drafting time are stored.

        Requests whose proposers have equal keys share those statistics. A key of None means that
        each request keeps its own statistics.
        """
        return id(self)

    @property
    def drafts_in_step(self) -> bool:
        """Return whether the GPU both drafts and verifies tokens, without a host round trip.

        If so, the host passes placeholder ids as the draft, and the GPU fills them in. The drafting
        time then counts as part of the decode step's time.
        """
        return False

    def for_request(self) -> "Proposer":
        """Return the proposer for a new request: `self`, unless each request needs its own."""
        return self

    def for_sequence(self, sequence: Sequence) -> "Proposer":
        """Return the proposer that should draft tokens for `sequence`. The default is `self`.

        This is called when generation starts, and again after a rewind. A proposer that remembers
        the sequence's tokens, as n-gram lookup does, can return a fresh instance to forget them.
        """
        return self


class NgramProposer(Proposer):
    """Drafts tokens by n-gram lookup in the sequence so far.

    The lookup finds the most recent earlier occurrence of the last three tokens. The tokens that
    followed that occurrence become the draft.
    """

    def __init__(self) -> None:
        # For each n-gram so far, the position after its latest occurrence.
        self._ngram_ends: dict[tuple[int, ...], int] = {}
        self._indexed = _NGRAM_SIZE

    @property
    def stats_key(self) -> None:
        """Return None, which means that requests do not share their draft acceptance statistics.

        The acceptance rate of n-gram lookup depends on each request's text.
        """
        return None

    def for_sequence(self, sequence: Sequence) -> Proposer:
        return NgramProposer()

    def propose(self, sequence: Sequence, num_drafts: int) -> list[int]:
        tokens = sequence.tokens
        for end in range(self._indexed, len(tokens)):
            self._ngram_ends[tuple(tokens[end - _NGRAM_SIZE : end])] = end
        self._indexed = max(len(tokens), _NGRAM_SIZE)
        at = self._ngram_ends.get(tuple(tokens[-_NGRAM_SIZE:]), 0)
        matched = 0
        while matched < min(at, LONGEST_DRAFT) and tokens[at - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        # A longer match earns a longer draft. A draft that reaches the text's end starts over.
        num_drafts = min(num_drafts, max(matched - 1, 0))
        return [tokens[at + offset % (len(tokens) - at)] for offset in range(num_drafts)]


class ModelProposer(Proposer):
    """Drafts tokens by greedy decoding with a smaller draft model, which has its own KV cache."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._context_length = engine.limits.context_length
        # `new_sequence` would raise if the draft model has been closed.
        self._draft_sequence = Sequence(SequenceCache(engine.pool), engine.limits.rope_thresholds)
        self._has_failed = False

    @property
    def stats_key(self) -> Hashable:
        return id(self._engine)

    def for_request(self) -> Proposer:
        return ModelProposer(self._engine)

    def for_sequence(self, sequence: Sequence) -> Proposer:
        """Return the proposer that should draft tokens for `sequence`.

        That is normally `self`. A prompt with images or audio gets an n-gram proposer instead,
        because the draft model cannot read their features.
        """
        return NgramProposer() if sequence.media else self

    def propose(self, sequence: Sequence, num_drafts: int) -> list[int]:
        """Return the draft model's next `num_drafts` tokens.

        The list is empty if the draft model has failed or has been closed.
        """
        try:
            return [] if self._has_failed else self._generate_greedily(sequence.tokens, num_drafts)
        except GenloopError as error:
            level = logging.DEBUG if self._engine.closed else logging.WARNING
            logger.log(level, "The draft model failed, so this answer goes on alone. %s", error)
            self._has_failed = True
            return []

    def _generate_greedily(self, tokens: list[int], num_drafts: int) -> list[int]:
        draft_sequence = self._draft_sequence
        num_drafts = min(num_drafts, self._context_length - len(tokens))
        if num_drafts <= 0:
            return []
        shared = common_prefix_length(np.array(draft_sequence.tokens), np.array(tokens))
        draft_sequence.truncate(shared)
        if not draft_sequence.tokens:
            draft_sequence.extend(tokens)
        for token in tokens[len(draft_sequence.tokens) :]:
            draft_sequence.append(token)
        # Any recurrent state is then checkpointed before the draft.
        draft_sequence.set_branch_points([0, len(tokens)])
        for _ in range(num_drafts):
            compute_pending(self._engine, [draft_sequence])
            assert draft_sequence.prediction is not None
            draft_sequence.append(greedy_token(draft_sequence.prediction))
        return draft_sequence.tokens[len(tokens) :]


class AssistantProposer(Proposer):
    """Proposes tokens with Gemma 4's draft model, which Google calls an "assistant".

    That draft model reads the main model's KV cache and last hidden state.
    """

    def __init__(self, engine: Engine, decoder: Decoder) -> None:
        self._engine = engine
        self._decoder = decoder

    @property
    def drafts_in_step(self) -> bool:
        return self._engine.is_fused and not self._decoder.drafter

    def propose(self, sequence: Sequence, num_drafts: int) -> Items[int]:
        cache, hidden, position = sequence.cache, sequence.last_hidden, len(sequence.tokens) - 1
        with suppress(OutOfMemoryError), self._engine.locked("to draft"):
            num_cached = min(sequence.num_computed, cache.length)
            if hidden is None or num_drafts <= 0 or num_cached < position:
                return []
            if cache.is_batched or any(at.block.is_compact for at in cache.locations.values()):
                # The assistant cannot read a batched or compact block. The next step would move the
                # cache to blocks of its own anyway.
                if cache.rewind(position) != position:
                    return []
                cache.reserve(1)
            return self._decoder.draft(cache, position, sequence.tokens[-1], hidden, num_drafts)
        return []
