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
from genloop.engine.sequence import Sequence, common_length
from genloop.engine.step import Work
from genloop.sampling.draw import likeliest
from genloop.speculation.proposers import Proposer
from genloop_kv import Cache
from genloop_models.errors import GenloopError, OutOfMemoryError

logger = logging.getLogger("genloop")

_KEPT_CACHES = 8


@dataclass(eq=False)
class _HeadCache:
    """The KV cache of the multi-token prediction (MTP) head, for one sequence.

    The cache can be rebuilt from the main model's hidden states.
    """

    owner: weakref.ref[Sequence]
    cache: Cache
    made_from: NDArray[np.int64]  # The tokens that the rows were computed from, without drafts.
    scope: Hashable

    def usable_rows(self, tokens: NDArray[np.int64]) -> int:
        """Return how many cached rows a sequence with these tokens can reuse.

        The sequence's last row never counts, since it must be computed again to get logits.
        """
        return self.cache.resume_point(max(common_length(self.made_from, tokens[:-1]) - 1, 0))

    @property
    def is_abandoned(self) -> bool:
        """Return whether the owning sequence was garbage-collected, or its KV cache was emptied."""
        owner = self.owner()
        return owner is None or not owner.cache.length


class MtpProposer(Proposer):
    """Proposes the tokens that the model's multi-token prediction (MTP) head predicts.

    The head prefills a prompt only when the first draft is requested, so it never adds to the time
    to first token.
    """

    def __init__(self, model: Engine, head: Engine) -> None:
        self.head = head
        self._model = model
        self._caches: list[_HeadCache] = []  # Least recently used first.
        self._has_failed = False

    def propose(self, sequence: Sequence, count: int) -> list[int]:
        rows = len(sequence.tokens) - 1
        count = min(count, self.head.limits.context_length - rows)
        if count <= 0 or not 0 < rows <= min(sequence.num_computed, len(sequence.hidden.rows)):
            return []
        with self._model.working("to draft"):
            try:
                prediction, cache = self.predict(sequence)
                draft = [likeliest(prediction)]
                while len(draft) < count:
                    assert prediction.hidden is not None
                    prediction = self._run(cache, cache.length, draft[-1:], prediction.hidden[None])
                    draft.append(likeliest(prediction))
            except OutOfMemoryError:
                return []
            except GenloopError as error:
                # The answer does not need drafts. A lasting fault is reported only once.
                level = logging.DEBUG if self._has_failed else logging.WARNING
                logger.log(level, "The MTP head failed, so this step has no draft. %s", error)
                self._has_failed = True
                return []
        return draft

    def predict(self, sequence: Sequence) -> tuple[Prediction, Cache]:
        """Run the multi-token prediction (MTP) head up to the end of the sequence.

        Return the head's prediction of the next token, and the head's updated KV cache.
        """
        tokens = np.array(sequence.tokens, np.int64)
        own, rows = self._cache_for(sequence, tokens), len(tokens) - 1
        with self.head.working("to draft"):
            start = own.cache.rewind(own.usable_rows(tokens))
        own.made_from = tokens  # Set after the rewind, so that every row left matches them.
        while True:
            end = start + self.head.limits.next_chunk(start, rows, rows)
            following = sequence.tokens[start + 1 : end + 1]
            hidden = sequence.hidden.rows[start:end]
            prediction = self._run(own.cache, start, following, hidden, expected_length=rows)
            if (start := end) == rows:
                return prediction, own.cache

    def _run(
        self,
        cache: Cache,
        start: int,
        tokens: list[int],
        hidden: NDArray[Any],
        expected_length: int = 0,
    ) -> Prediction:
        """Run one step of the multi-token prediction head over `tokens`.

        `hidden` has the hidden state that precedes each token. `start` is the step's first position
        in the head's KV cache. During prefill, `expected_length` is the length that the cache will
        reach, so that the cache is grown only once.
        """
        work = Work(cache, start, tokens, expected_length=expected_length, target_hidden=hidden)
        to_come = max(expected_length - work.end, 0)
        # With this step limit, lack of memory is an error at once, and the answer gets no draft.
        (result,) = self.head.run([work._replace(to_come=to_come, step_limit=1)])
        if result.error:
            raise result.error
        assert result.predictions
        return result.predictions[0]

    def _cache_for(self, sequence: Sequence, tokens: NDArray[np.int64]) -> _HeadCache:
        """Return the multi-token prediction head's KV cache for a sequence.

        A new sequence starts from the longest cached prefix, such as the previous turn of a chat.
        This also frees the head's caches for finished sequences, and the least recently used caches
        if there are too many.
        """
        own = next((held for held in self._caches if held.owner() is sequence), None)
        if own is None:
            own = _HeadCache(weakref.ref(sequence), Cache(self.head.pool), tokens, sequence.scope)
            shared = (held for held in self._caches if held.scope == sequence.scope)
            source = max(shared, key=lambda held: held.usable_rows(tokens), default=None)
            with self.head.working("to draft"):
                if source and source.is_abandoned:
                    own = source
                    own.owner = weakref.ref(sequence)
                elif source:
                    own.cache.copy_from(source.cache, source.usable_rows(tokens))
        others = [held for held in self._caches if held is not own]
        kept = [held for held in others if not held.is_abandoned][1 - _KEPT_CACHES :]
        self._caches = [*kept, own]
        for held in others:
            if held not in kept:
                held.cache.clear()
        return own
