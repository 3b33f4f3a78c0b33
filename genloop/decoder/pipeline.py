"""Replaying captured steps through a device's queue, and starting the next one early.

Between two steps the host records a result, reads the token's text, hands it to the caller, and
plans and stages the next step. On a GPU that is a tenth of the time. So while a step runs, the next
one's inputs are staged, all but its token. The token is chosen as soon as the result arrives, and
the next step is launched before the forward call returns. The rest of the host's work then overlaps
it, and when the engine asks for that step, it has only to wait.

A step that was started early writes one row past the cache's length, where nothing counts. If
anything else is asked for first, it is waited for and forgotten. Recurrent state has no such spare
row, so a model that has any is never started early.

An assistant's draft steps go through the same queue. The step that verifies them is planned and
launched while they run, and takes their tokens on the device. When its result arrives, the next
draft is started early in the same way.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.binding import Binding
from genloop.decoder.inputs import ForwardBatch
from genloop.decoder.prediction import Prediction, StepOutputs
from genloop.decoder.queued_draft import TOKEN_BYTES, QueuedDraft
from genloop.providers.queue import Queue
from genloop_kv import Buffer, Cache, Memory, Rows, View


def _cache_after(step: ForwardBatch) -> Cache:
    advanced = copy.copy(step.caches[0])
    advanced.advance(step.tokens.shape[1])
    return advanced


class Pipeline:
    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self._is_busy = False
        self._started: tuple[object, ...] | None = None  # What identifies the early step.

    def settle(self) -> None:
        """Wait for any early step, and forget it."""
        self._started = None
        if self._is_busy:
            self.queue.wait()
            self._is_busy = False

    def upload(self, buffer: Buffer, words: NDArray[np.int32]) -> None:
        """Begin work in the queue that is not waited for. Any early step is forgotten."""
        self._started, self._is_busy = None, True
        self.queue.upload(buffer, words)

    def mark_started(self, key: tuple[object, ...]) -> None:
        """Name the early step that has just been queued."""
        self._started = key

    def claim(self, key: tuple[object, ...]) -> bool:
        """Whether this is the early step, with nothing done since. It is forgotten either way."""
        started, self._started = self._started, None
        return started == key

    def run(
        self,
        step: ForwardBatch,
        views: Sequence[View],
        binding: Binding,
        replay: Callable[[], None],
    ) -> StepOutputs:
        """`replay` queues the captured graph that `binding` belongs to."""
        cache = step.caches[0]
        was_early = self.claim((binding, cache, cache.length, step.tokens.item(0)))
        if not was_early:
            binding.outputs.prepare()
            binding.stage(step, views)
            self._launch(binding, replay, step.queued_draft)
        has_room = all(cache.rows(i) + 2 <= view.present_rows for i, view in enumerate(views))
        choose = step.choose if has_room else None
        if choose:
            binding.stage(replace(step, caches=[_cache_after(step)]), views)
        prepare_draft = step.prepare_draft if step.queued_draft else None
        start_draft = prepare_draft(_cache_after(step)) if prepare_draft else None
        words, *drafted = self.queue.wait()
        self._is_busy = False
        draft = step.queued_draft.receive(*drafted) if step.queued_draft else []
        outputs = binding.outputs.unpack(words)
        outputs.was_early = was_early
        if start_draft:
            start_draft(draft, outputs)
        prediction = Prediction(outputs, 0)
        if choose and prediction.is_finite and (token := choose(prediction)) is not None:
            binding.stage_token(token)
            outputs.give_up_logits()
            binding.outputs.forget_unread()
            self._launch(binding, replay)
            self.mark_started((binding, cache, cache.length + 1, token))
        return outputs

    def _launch(
        self, binding: Binding, replay: Callable[[], None], draft: QueuedDraft | None = None
    ) -> None:
        self.upload(*binding.joined_inputs)
        if draft:
            self._copy_to_input(draft, binding)
        replay()
        self.queue.download(binding.outputs.small_buffer, *([draft.buffer] if draft else []))

    def _copy_to_input(self, draft: QueuedDraft, binding: Binding) -> None:
        """Zeros were staged in the draft's places, so a 64-bit id needs only its lower half."""
        for addresses in binding.token_addresses():
            for target, source in zip(addresses[1:], draft.addresses(), strict=True):
                self.queue.copy(target, source, TOKEN_BYTES)


class SettlingMemory:
    """A device's memory that waits for an early step before it does anything."""

    def __init__(self, memory: Memory, pipeline: Pipeline) -> None:
        self._memory = memory
        self._settle = pipeline.settle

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
        return self._memory.free_bytes()
