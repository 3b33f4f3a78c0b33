"""A generation request in the scheduler, and the output chunks that its caller has yet to read."""

import time
from collections import deque
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

from genloop.engine.step import StepResult
from genloop.results import Chunk, Result, Timings, TokenLogprob, Usage
from genloop.sampling.draw import token_logprob
from genloop.scheduler.generation import Generation

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_ARRIVALS = count()


class PromptScorer:
    """Collects the log-probability of each prompt token, chunk by chunk during prefill.

    Each chunk's logits are reduced to a few numbers per token, and then discarded.
    """

    def __init__(self, prompt: list[int], num_alternatives: int) -> None:
        self.logprobs: list[TokenLogprob] = []  # Of each token after the first.
        self._prompt = prompt
        self._num_alternatives = num_alternatives

    @property
    def is_done(self) -> bool:
        return len(self.logprobs) == len(self._prompt) - 1

    def record(self, result: StepResult) -> None:
        """Record the logprobs of the prompt tokens that one prefill step predicted.

        A preempted request restarts its prefill, so positions that are already recorded are
        skipped.
        """
        predictions = result.predictions or ()
        first_predicted = result.work.end - len(predictions) + 1
        for position, prediction in enumerate(predictions, first_predicted):
            if position == len(self.logprobs) + 1 and not self.is_done:
                token = self._prompt[position]
                logprob = token_logprob(prediction.logits(), token, self._num_alternatives)
                self.logprobs.append(logprob)


class Request:
    """One generation request in the scheduler: its progress, output chunks, and result or error.

    The scheduler adds chunks, and a stream or the server takes them from `unread`.
    """

    def __init__(self, generation: Generation, max_unread: int | None, arrived_at: float) -> None:
        self.generation, self.sequence = generation, generation.sequence
        self.max_unread = max_unread  # The request pauses at this many unread chunks.
        self.unread: deque[Chunk] = deque()
        self.num_cached_tokens = self.num_drafted_tokens = self.num_accepted_tokens = 0
        self.is_cancelled = False
        self.arrival_order = next(_ARRIVALS)
        self.has_started = False
        # The sequence's length when it was last preempted to make room for its own step.
        self.self_preempted_length = 0
        self.loop: AbstractEventLoop | None = None  # The event loop of any task that awaits it.
        # While it waits: the request that is computing a shared prefix, and that prefix's length.
        self.awaited_prefix: tuple[Request, int] | None = None
        self.error: BaseException | None = None
        self.result: Result | None = None
        self.num_prompt_tokens = self.sequence.prompt_length
        self.arrived_at = self.started_at = self._first_token_at = self._last_token_at = arrived_at
        self._timeout = generation.options.timeout
        self.deadline = None if self._timeout is None else arrived_at + self._timeout
        self._chunks: list[Chunk] = []
        self.scorer: PromptScorer | None = None
        if (alternatives := generation.options.prompt_logprobs) is not None:
            self.scorer = PromptScorer(self.sequence.tokens[: self.num_prompt_tokens], alternatives)

    @property
    def is_finished(self) -> bool:
        return self.result is not None or self.error is not None

    @property
    def must_end(self) -> bool:
        """Return whether the request was cancelled, has timed out, or has lost its asyncio caller.

        The caller is lost when its event loop closes. A stream with a `max_unread` limit is exempt:
        it pauses instead, because another event loop may go on reading it.
        """
        if self.loop and self.max_unread is None and self.loop.is_closed():
            return True
        deadline = self.deadline
        return self.is_cancelled or (deadline is not None and time.perf_counter() >= deadline)

    @property
    def is_prefilling(self) -> bool:
        return self.sequence.num_computed < self.num_prompt_tokens

    @property
    def is_scoring(self) -> bool:
        """Return whether the request asked for prompt logprobs and does not yet have them all.

        Such a request needs the logits of every prompt token, so it cannot reuse a cached prefix.
        """
        return self.scorer is not None and not self.scorer.is_done

    @property
    def prefill_progress(self) -> tuple[int, int]:
        return min(self.sequence.num_computed, self.num_prompt_tokens), self.num_prompt_tokens

    @property
    def is_paused(self) -> bool:
        return self.is_backlogged or self.is_loop_stopped

    @property
    def is_backlogged(self) -> bool:
        return self.max_unread is not None and len(self.unread) >= self.max_unread

    @property
    def is_loop_stopped(self) -> bool:
        """Return whether the caller's event loop has stopped running, for example after Ctrl-C."""
        return self.loop is not None and not self.loop.is_running()

    def is_readable(self) -> bool:
        """Return whether a read would not block: a chunk is waiting, or the request has ended."""
        return bool(self.unread) or self.is_finished

    def defer_timeout(self) -> None:
        """Count the request's timeout from when it leaves the queue, not from when it arrived."""
        self.deadline = None

    def mark_started(self) -> None:
        self.has_started = True
        self.started_at = time.perf_counter()
        if self.deadline is None and self._timeout is not None:
            self.deadline = self.started_at + self._timeout

    def add_chunk(self, chunk: Chunk) -> None:
        if self.scorer and not self._chunks:
            chunk = replace(chunk, prompt_logprobs=self.scorer.logprobs)
        if chunk.token_ids:
            self._last_token_at = time.perf_counter()
            self._first_token_at = self._first_token_at if self._chunks else self._last_token_at
        self._chunks.append(chunk)
        self.unread.append(chunk)

    def build_result(self) -> None:
        """Build the request's final `result` from all of its output chunks."""
        chunks, last = self._chunks, self._chunks[-1]
        token_ids = [token for chunk in chunks for token in chunk.token_ids]
        computed = self.num_prompt_tokens - self.num_cached_tokens
        timings = Timings(
            self._first_token_at - self.arrived_at,
            _rate(computed, self._first_token_at - self.started_at),
            _rate(len(token_ids) - 1, self._last_token_at - self._first_token_at),
        )
        self.result = Result(
            "".join(chunk.text for chunk in chunks),
            "".join(chunk.reasoning for chunk in chunks),
            [call for chunk in chunks for call in chunk.tool_calls],
            token_ids,
            None if last.logprobs is None else [p for c in chunks for p in c.logprobs or ()],
            last.finish_reason or "cancelled",
            Usage(
                self.num_prompt_tokens,
                self.num_cached_tokens,
                len(token_ids),
                self.num_drafted_tokens,
                self.num_accepted_tokens,
                self.generation.num_reasoning_tokens,
            ),
            timings,
            chunks[0].prompt_logprobs,
            last.stop_string,
        )


def _rate(count: int, seconds: float) -> float:
    return count / seconds if count > 0 and seconds > 0 else 0.0
