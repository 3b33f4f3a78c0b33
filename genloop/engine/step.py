"""A step as a value: the work that the engine is given, and the results that it returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from genloop.decoder.inputs import Guess
from genloop.decoder.media import Span
from genloop.decoder.prediction import Prediction
from genloop_kv import Cache
from genloop_models.errors import GenloopError


class Work(NamedTuple):
    """What to compute for one sequence in one step. The functions in `planning` make it."""

    cache: Cache
    start: int  # The position of the first token. The cache is rewound to here.
    tokens: Sequence[int]  # The sequence's own tokens from `start` on, or a chunk of them.
    draft: Sequence[int] = ()  # Proposed tokens that follow them, to be verified. May be pending.
    media: Sequence[Span] = ()  # The spans that lie within the tokens.
    num_logits: int = 1  # Logits are wanted after this many of the last tokens, draft included.
    padding: int = 0  # Filler tokens that bring the step to one of the provider's step sizes.
    expected_length: int = 0  # The whole sequence's length.
    to_come: int = 0  # Tokens of the prompt that follow, so that a long one allocates once.
    # It shares a forward call with the others so marked that are as long: one token each, or else
    # the starts of short prompts, with their padding and no logits.
    batched: bool = False
    step_limit: int | None = None  # The sequence's, under which this was planned.
    checkpoint_before: bool = False
    checkpoint_after: bool = False
    likely_resumes: Sequence[int] = ()  # Lengths whose checkpoints are the last to make way.
    target_hidden: NDArray[Any] | None = None  # This and the next are as in `ForwardBatch`.
    guess: Guess | None = None

    @property
    def end(self) -> int:
        """The sequence's computed length once this work is done. A draft does not count."""
        return self.start + len(self.tokens)


class StepResult(NamedTuple):
    """What came of a piece of work: predictions, or an error, or neither.

    It is neither if the work must be planned again: the cache lost rows after it was planned, as it
    does when a neighbour in its batch fails, or memory was short.
    """

    work: Work  # With any pending draft filled in.
    predictions: Sequence[Prediction] | None = None  # As many as `work.num_logits`.
    error: GenloopError | None = None
    step_limit: int | None = None  # If memory was short: the most tokens to try in a step.
