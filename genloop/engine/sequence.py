"""A sequence's tokens, and the record of how many of those tokens are in the KV cache."""

import copy
from bisect import bisect_left
from collections import deque
from collections.abc import Hashable, Mapping
from collections.abc import Sequence as Items
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.inputs import MediaSpan
from genloop.decoder.prediction import Logits, Prediction
from genloop.engine.step import StepResult
from genloop_kv import SavedRows, SequenceCache

_MAX_PROMPT_RESULTS = 4  # Each holds a whole vocabulary's logits.


class PromptResult(NamedTuple):
    """A request's first prediction and its speculative drafts, saved for identical requests.

    Logits vary slightly with the number of tokens in a forward pass. To give exactly the same
    output, a repeated request must start from the same logits, and verify the same drafts.
    """

    prediction: Prediction  # Of the first generated token.
    # The draft that each decode step verified, by a hash of the tokens generated before that step.
    drafts: dict[int, Items[int]]


class HiddenStates:
    """A sequence's last-layer hidden states, kept for a multi-token prediction (MTP) head.

    `rows[i]` is the state at token position i. `rows` is empty if the model outputs no states.
    """

    def __init__(self, rows: NDArray[Any] | None = None) -> None:
        # A rewind does not shorten this, so rows past the sequence's `num_computed` are stale.
        self.rows = np.zeros((0, 0), np.float32) if rows is None else rows

    def record(self, start: int, rows: NDArray[Any]) -> None:
        """Store hidden states for consecutive token positions, beginning at `start`."""
        end, held = start + len(rows), self.rows
        is_alike = (held.shape[1:], held.dtype) == (rows.shape[1:], rows.dtype)
        if end > len(held) or not is_alike:
            # Positions that are never stored stay zero. The MTP head then drafts worse tokens, but
            # drafts are verified, so the generated text does not change.
            grown = np.zeros((end + end // 4, rows.shape[1]), rows.dtype)
            if is_alike:
                grown[: len(held)] = held
            self.rows = grown
        self.rows[start:end] = rows

    def copy_prefix(self, length: int) -> "HiddenStates":
        return HiddenStates(self.rows[:length].copy())


class Sequence:
    """A prompt and the tokens generated after it, together with their KV cache.

    The token list is the source of truth: anything missing from the cache is recomputed from the
    tokens. Change a sequence only through its methods.

    `rope_thresholds` is for models whose RoPE scaling depends on the sequence's length, as with
    LongRoPE. With a threshold of 4,096, growing to 4,097 tokens invalidates the whole cache, and so
    does truncating back to 4,096.
    """

    def __init__(self, cache: SequenceCache, rope_thresholds: Items[int] = ()) -> None:
        self.cache = cache
        self.rope_thresholds = rope_thresholds
        self.tokens: list[int] = []
        self.media: list[MediaSpan] = []
        self.prompt_length = 0  # The tokens after it were generated.
        # The cache is trusted up to this length, though eviction may leave it shorter. The next
        # step drops anything beyond, such as a rejected draft. Methods lower this before they
        # change the tokens, and raise it only after, so Ctrl-C at any line is safe.
        self.num_computed = 0
        self.prediction: Prediction | None = None  # Of the next token, once all are computed.
        # Draft tokens that the cache already holds, each with the prediction that follows it.
        self.draft_predictions: deque[tuple[int, Prediction]] = deque()
        self.last_draft: Items[int] = ()  # The draft that the last step verified.
        # The hidden state from which the last token was chosen, if the model gave it.
        self.last_hidden: NDArray[Any] | None = None
        self.hidden = HiddenStates()
        # Lengths at which a later prompt is likely to differ from this one, in rising order.
        # Prefill stops at each, and takes a KV cache snapshot.
        self.branch_points: list[int] = []
        # Set while memory is short. Steps then have at most this many tokens, and no draft.
        self.max_step_tokens: int | None = None
        self.cache_scope: Hashable = None
        # By prompt length: for this prompt, and for earlier prompts that it begins with.
        self.prompt_results: dict[int, PromptResult] = {}

    @property
    def is_decoding(self) -> bool:
        """Return whether the sequence is in the decode phase.

        In that phase only the newest generated token is missing from the KV cache.
        """
        computed = min(self.num_computed, self.cache.length)
        return computed + 1 == len(self.tokens) > self.prompt_length

    @property
    def likely_resume_points(self) -> list[int]:
        """Return the prefix lengths that a later prompt is most likely to reuse.

        Examples are the end of a shared system prompt, and the end of this whole prompt.
        """
        points = (point for point in self.branch_points if point != self.prompt_length)
        own_end = self.prompt_results.keys() & {self.prompt_length}
        return [*points, self.prompt_length - 1, *own_end]

    def resume_point(self, length: int) -> int:
        """Return the nearest position at or before `length` to which the KV cache can rewind.

        Sliding-window and recurrent layers forget earlier tokens, so not every position works.
        """
        length = min(length, self.num_computed)
        while (point := self.cache.resume_point(self._snap_to_image_start(length))) != length:
            length = point
        return length

    def prefix_keys(self) -> NDArray[np.int64]:
        """Return an integer for each token, for finding the prefix that two sequences share.

        For text, the integer is normally the token id. For an image or audio clip it is a hash of
        the content, because different images have the same placeholder ids.
        """
        # Sequences on opposite sides of a RoPE threshold cannot share a cache. This offset keeps
        # their tokens from matching.
        rope_offset = self._num_thresholds_passed(len(self.tokens)) << 32
        keys = np.array(self.tokens, np.int64) + rope_offset
        for span in self.media:
            keys[span.start : span.end] = -1 - int.from_bytes(span.digest[:7]) - rope_offset
        return keys

    def prefix_view(self, length: int) -> "Sequence":
        """Return a shallow copy of this sequence, truncated to `length` tokens.

        The copy shares this sequence's KV cache, so treat the copy as read-only.
        """
        prefix = copy.copy(self)
        prefix.tokens = self.tokens.copy()
        prefix.truncate(length)
        return prefix

    # Changing the tokens

    def extend(self, tokens: Items[int], media: Items[MediaSpan] = ()) -> None:
        """Add to the prompt. Everything generated so far becomes part of the prompt too."""
        self.forget_predictions()
        self._invalidate_on_rope_change(len(self.tokens) + len(tokens))
        self.branch_points = [self.num_computed, len(self.tokens) + len(tokens)]
        self.media = [*self.media, *media]
        self.tokens += tokens
        self.prompt_length = len(self.tokens)

    def append(self, token: int) -> None:
        """Add a generated token, and check it against the next speculative token, if there is one.

        Suppose that the last step ran the draft [A, B]. Appending A accepts it: the logits after A
        are already computed, and become `self.prediction`. Appending any other token discards both
        A and B. No other code accepts or rejects draft tokens.
        """
        drafted = self.draft_predictions
        hidden = self.prediction.hidden if self.prediction else None
        self.forget_predictions()
        self._invalidate_on_rope_change(len(self.tokens) + 1)
        self.tokens.append(token)
        self.last_hidden = hidden
        if drafted and drafted[0][0] == token:
            self.num_computed = len(self.tokens)
            self.prediction = drafted.popleft()[1]
            self.draft_predictions = drafted

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens. The cache is rewound at the next step."""
        if length < len(self.tokens):
            self.forget_predictions()
            self._invalidate_on_rope_change(length)
            self.num_computed = min(self.num_computed, self._snap_to_image_start(length))
            self.prompt_length = min(self.prompt_length, length)
            del self.tokens[length:]
        self.media = [span.intersect(0, length) for span in self.media if span.start < length]

    def set_prompt_length(self, length: int) -> None:
        """Set where the prompt ends. Length limits and penalties treat the rest as generated."""
        self.prompt_length = length

    def set_branch_points(self, lengths: Items[int]) -> None:
        self.branch_points = sorted(lengths)

    def set_max_step_tokens(self, num_tokens: int | None) -> None:
        self.max_step_tokens = num_tokens

    def set_cache_scope(self, scope: Hashable) -> None:
        """Let this sequence share cached prefixes only with sequences that have an equal `scope`.

        The scope is normally the request's `cache_salt` option.
        """
        self.cache_scope = scope

    # Recording what is computed

    def commit(self, result: StepResult) -> None:
        """Record the result of this sequence's last step, or raise that step's error."""
        if result.error:
            raise result.error
        work, predictions = result.work, result.predictions
        if predictions is None:
            self.max_step_tokens = result.max_step_tokens or self.max_step_tokens
            return
        if predictions and (hidden := predictions[0].outputs.all_hidden_states) is not None:
            self.hidden.record(work.start, hidden[predictions[0].row if work.batched else 0])
        self.prompt_results = self._prompt_results_within(work.start)
        self.num_computed, self.last_draft = work.end, work.draft
        if work.end == len(self.tokens):
            first = len(predictions) - len(work.draft)
            if work.draft:
                self.draft_predictions = deque(zip(work.draft, predictions[first:], strict=True))
            self.prediction, self.max_step_tokens = predictions[first - 1], None

    def save_prompt_result(self, prediction: Prediction) -> None:
        """Save the prediction that follows the prompt, for later requests with the same prompt."""
        earlier = list(self.prompt_results.items())[1 - _MAX_PROMPT_RESULTS :]
        self.prompt_results = dict([*earlier, (self.prompt_length, PromptResult(prediction, {}))])

    def restore_prompt_result(self) -> None:
        """If the whole prompt was found in the prefix cache, restore the saved next-token logits.

        The prompt then needs no forward pass.
        """
        if (length := self.num_computed) == len(self.tokens):
            self.cache.rewind(length)
            self.prediction = self.prompt_results[length].prediction

    def adopt_cache(self, other: "Sequence", length: int) -> None:
        """Take over the KV cache of `other`, without copying it.

        The two sequences must have the same first `length` tokens.
        """
        self.prompt_results = other._prompt_results_within(length)
        self.num_computed = other.num_computed = 0
        self.cache, other.cache = other.cache, self.cache
        self.cache.idle_since = None
        self.hidden, other.hidden = other.hidden, self.hidden
        passed = {self._num_thresholds_passed(len(sequence.tokens)) for sequence in (self, other)}
        self.num_computed = length if len(passed) == 1 else 0

    def copy_prefix(self, other: "Sequence", length: int) -> None:
        """Copy the cached keys and values of the first `length` tokens from `other`.

        The two sequences must have the same first `length` tokens.
        """
        self.num_computed = 0
        self.cache.copy_from(other.cache, length)
        self.hidden = other.hidden.copy_prefix(self.cache.length)
        self.prompt_results = other._prompt_results_within(self.cache.length)
        self.num_computed = self.cache.length

    def load_cache(
        self, rows: SavedRows, length: int, num_computed: int, checkpoints: Mapping[int, SavedRows]
    ) -> None:
        """Restore the KV cache from `rows`, the saved keys and values of `length` tokens.

        Tokens from position `num_computed` on will be recomputed. If `rows` is incomplete, nothing
        is loaded, and every token will be recomputed.

        `checkpoints` has snapshots that the cache can rewind to, keyed by their length in tokens.
        """
        self.num_computed = 0
        if self.cache.load(length, rows):
            for at, saved in checkpoints.items():
                self.cache.load_checkpoint(at, saved)
            self.num_computed = num_computed

    def load_hidden(self, rows: NDArray[Any]) -> None:
        self.hidden = HiddenStates(rows.copy())

    def replace_logits(self, logits: Logits) -> None:
        """Replace the model's next-token logits with these, for the sampler to use."""
        self.prediction = Prediction.from_logits(logits)

    def forget_predictions(self) -> None:
        self.prediction = self.last_hidden = None
        self.draft_predictions = deque()

    def _prompt_results_within(self, length: int) -> dict[int, PromptResult]:
        return {at: result for at, result in self.prompt_results.items() if at <= length}

    def _num_thresholds_passed(self, length: int) -> int:
        return bisect_left(self.rope_thresholds, length)

    def _invalidate_on_rope_change(self, new_length: int) -> None:
        if self._num_thresholds_passed(new_length) != self._num_thresholds_passed(len(self.tokens)):
            self.num_computed = 0

    def _snap_to_image_start(self, length: int) -> int:
        """Return the position `length`, moved back to the start of any image that it would split.

        An image's tokens attend to each other, so the KV cache must keep all or none of them.
        """
        images = (span for span in self.media if span.is_indivisible)
        return next((span.start for span in images if span.start < length < span.end), length)


def common_prefix_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
