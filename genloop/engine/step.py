"""The input (`StepWork`) and the output (`StepResult`) of one engine step, for one sequence."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from genloop.decoder.inputs import GpuSamplingParams, MediaSpan
from genloop.decoder.prediction import Prediction
from genloop_kv import SequenceCache
from genloop_models.errors import GenloopError


class StepWork(NamedTuple):
    """What to compute for one sequence in one step, as decided by the `scheduling` module."""

    cache: SequenceCache
    start: int  # The position of the first token. The cache is rewound to here.
    tokens: Sequence[int]  # The sequence's own tokens from `start` on, or a chunk of them.
    draft: Sequence[int] = ()  # Proposed tokens to verify after them, or a `pending_draft`.
    media: Sequence[MediaSpan] = ()  # The images and audio clips that lie within the tokens.
    num_logits: int = 1  # Logits are wanted after this many of the last tokens, draft included.
    padding: int = 0  # Tokens to add, which bring the step to one of the provider's step sizes.
    expected_length: int = 0  # The whole sequence's length, including later chunks.
    # Prompt tokens in later steps. With it, a long prompt's cache grows only once.
    num_upcoming: int = 0
    # Whether it shares a forward call with the step's other batched work. A batch has either one
    # token per sequence, or short prompts that are padded to one length and give no logits.
    batched: bool = False
    max_step_tokens: int | None = None  # The sequence's `max_step_tokens` when this was scheduled.
    checkpoint_before: bool = False
    checkpoint_after: bool = False
    likely_resume_points: Sequence[int] = ()  # Lengths whose KV cache snapshots are dropped last.
    target_hidden: NDArray[Any] | None = None  # See `ForwardBatch.target_hidden`.
    gpu_sampling: GpuSamplingParams | None = None

    @property
    def end(self) -> int:
        """Return the position just after this step's `tokens`, not counting draft tokens."""
        return self.start + len(self.tokens)


class StepResult(NamedTuple):
    """The outcome of one forward pass for one sequence.

    If it has neither predictions nor an error, nothing was computed, and the caller must retry.
    """

    work: StepWork  # With any pending draft filled in.
    # A retry is needed if memory was short, or if the KV cache lost tokens after the step was
    # scheduled. A failed batch, for example, can roll back the caches of all its sequences.
    predictions: Sequence[Prediction] | None = None  # As many as `work.num_logits`.
    error: GenloopError | None = None
    max_step_tokens: int | None = None  # If memory was short: the most tokens to try in a step.
