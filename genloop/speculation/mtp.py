"""Drafting with a model's own multi-token prediction (MTP) head, such as Qwen3.5's.

The head is a one-layer decoder with its own KV cache. At position i, it reads token i + 1 and the
main model's hidden state i, and predicts token i + 2. Each further draft token is predicted from
the previous draft token and the head's own hidden state.
"""

import logging
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.prediction import Prediction
from genloop.engine.engine import Engine
from genloop.engine.sequence import Sequence, common_prefix_length
from genloop.engine.step import StepWork
from genloop.sampling.draw import greedy_token
from genloop.speculation.proposers import Proposer
from genloop_kv import SequenceCache
from genloop_models.errors import GenloopError, OutOfMemoryError

logger = logging.getLogger("genloop")

_MAX_HEAD_CACHES = 8


@dataclass(eq=False)
class _HeadCache:
    """The KV cache of the multi-token prediction (MTP) head, for one sequence.

    Evicting this cache is safe, because `MtpProposer` recomputes whatever is missing.
    """

    sequence_ref: weakref.ref[Sequence]
    cache: SequenceCache
    source_tokens: NDArray[np.int64]  # The tokens that the rows were computed from, without drafts.
    cache_scope: Hashable

    def num_reusable_rows(self, tokens: NDArray[np.int64]) -> int:
        """Return how many rows (token positions) of this KV cache can be reused for `tokens`."""
        # Position i depends on token i + 1. The last position is always rerun, to get its logits.
        shared = common_prefix_length(self.source_tokens, tokens[:-1])
        return self.cache.resume_point(max(shared - 1, 0))

    @property
    def is_abandoned(self) -> bool:
        """Return whether the sequence that owns this multi-token prediction cache has ended."""
        owner = self.sequence_ref()
        # Drafting starts after prefill, so an empty main KV cache must have been freed since.
        return owner is None or not owner.cache.length


class MtpProposer(Proposer):
    """Drafts tokens with the model's multi-token prediction (MTP) head.

    The head must read the prompt to fill its own KV cache. It does so only when the first draft is
    needed, which leaves the time to first token unchanged.
    """

    def __init__(self, target: Engine, head: Engine) -> None:
        self.head = head
        self._target = target
        self._caches: list[_HeadCache] = []  # Least recently used first.
        self._has_failed = False

    def propose(self, sequence: Sequence, num_drafts: int) -> list[int]:
        num_rows = len(sequence.tokens) - 1
        num_drafts = min(num_drafts, self.head.limits.context_length - num_rows)
        num_hidden = min(sequence.num_computed, len(sequence.hidden.rows))
        if num_drafts <= 0 or not 0 < num_rows <= num_hidden:
            return []
        with self._target.locked("to draft"):
            try:
                prediction, cache = self.predict(sequence)
                draft = [greedy_token(prediction)]
                while len(draft) < num_drafts:
                    assert prediction.hidden is not None
                    hidden = prediction.hidden[None]
                    prediction = self._run_head(cache, cache.length, draft[-1:], hidden)
                    draft.append(greedy_token(prediction))
            except OutOfMemoryError:
                return []
            except GenloopError as error:
                # Decoding can go on without drafts. A lasting fault is reported only once.
                level = logging.DEBUG if self._has_failed else logging.WARNING
                logger.log(level, "The MTP head failed, so this step has no draft. %s", error)
                self._has_failed = True
                return []
        return draft

    def predict(self, sequence: Sequence) -> tuple[Prediction, SequenceCache]:
        """Run the multi-token prediction (MTP) head on the tokens that it has not yet seen.

        Return the head's logits for the token after `sequence.tokens[-1]`, and the head's KV cache.
        """
        tokens = np.array(sequence.tokens, np.int64)
        head_cache, num_rows = self._cache_for(sequence, tokens), len(tokens) - 1
        with self.head.locked("to draft"):
            start = head_cache.cache.rewind(head_cache.num_reusable_rows(tokens))
        head_cache.source_tokens = tokens  # After the rewind, so that every row left matches them.
        while True:
            end = start + self.head.limits.next_chunk_size(start, num_rows, num_rows)
            following = sequence.tokens[start + 1 : end + 1]
            hidden = sequence.hidden.rows[start:end]
            prediction = self._run_head(head_cache.cache, start, following, hidden, num_rows)
            if (start := end) == num_rows:
                return prediction, head_cache.cache

    def _run_head(
        self,
        cache: SequenceCache,
        start: int,
        tokens: list[int],
        hidden: NDArray[Any],
        expected_length: int = 0,
    ) -> Prediction:
        """Run the multi-token prediction head on `tokens`, and return its next-token prediction.

        `hidden[i]` is the hidden state of the token before `tokens[i]`. The head's KV cache is
        written from position `start`. In a chunked prefill, pass the cache's final length as
        `expected_length`, so that the cache is resized only once.
        """
        work = StepWork(cache, start, tokens, expected_length=expected_length, target_hidden=hidden)
        num_upcoming = max(expected_length - work.end, 0)
        # With this step limit, lack of memory is an error at once, and nothing is drafted.
        (result,) = self.head.run([work._replace(num_upcoming=num_upcoming, max_step_tokens=1)])
        if result.error:
            raise result.error
        assert result.predictions
        return result.predictions[0]

    def _cache_for(self, sequence: Sequence, tokens: NDArray[np.int64]) -> _HeadCache:
        """Return the multi-token prediction head's KV cache for a sequence, creating it if needed.

        A new cache reuses the longest matching prefix in the existing ones, such as a chat's
        previous turn. Each call also frees the caches of finished sequences, and the least recently
        used caches beyond `_MAX_HEAD_CACHES`.
        """
        head_cache = next((held for held in self._caches if held.sequence_ref() is sequence), None)
        if head_cache is None:
            cache = SequenceCache(self.head.pool)
            head_cache = _HeadCache(weakref.ref(sequence), cache, tokens, sequence.cache_scope)
            shared = (held for held in self._caches if held.cache_scope == sequence.cache_scope)
            source = max(shared, key=lambda held: held.num_reusable_rows(tokens), default=None)
            with self.head.locked("to draft"):
                if source and source.is_abandoned:
                    head_cache = source
                    head_cache.sequence_ref = weakref.ref(sequence)
                elif source:
                    head_cache.cache.copy_from(source.cache, source.num_reusable_rows(tokens))
        others = [held for held in self._caches if held is not head_cache]
        kept = [held for held in others if not held.is_abandoned][1 - _MAX_HEAD_CACHES :]
        self._caches = [*kept, head_cache]
        for held in others:
            if held not in kept:
                held.cache.clear()
        return head_cache
