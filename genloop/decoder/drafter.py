"""Running a Gemma 4 assistant over its target's cache, to draft several tokens in a round."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from numpy.typing import NDArray

from genloop.decoder.decoder import Decoder, refuse_problems
from genloop.decoder.ort.capture import CapturedStep, CapturedSteps, run_options
from genloop.decoder.ort.draft_buffers import DraftBinding, DraftBuffers
from genloop.providers.device import HOST, SessionConfig
from genloop_kv import Cache, View
from genloop_models.errors import OutOfMemoryError, ProviderError, format_bytes, warn
from genloop_models.planning.assistant.plan import KEPT_DRAFTS, DraftStep, Fit

_KEPT_BINDINGS = 8


def _warn_uncaptured(reason: str) -> None:
    warn(f"Drafting without graph capture, which is slower. {reason}")


def _key(views: Sequence[View], turn: int) -> Hashable:
    """A binding holds the cache's addresses, and is found only by the same addresses."""
    return turn, *[(view.block.identity, view.past_arena, view.past_rows) for view in views]


class Drafter:
    """The session of an assistant's draft step, with its bindings and captured graphs.

    A round uploads its inputs once, runs a step for each token, and reads the tokens back once.
    Steps take turns with two sets of buffers, each reading what the one before it wrote. So a
    round of any length needs two bindings, or two captured graphs, for each set of cache buffers.
    """

    def __init__(
        self, step: DraftStep, fit: Fit, target: Decoder, session_config: SessionConfig
    ) -> None:
        device = target.device
        self._step, self._fit, self._device, self._memory = step, fit, device, target.memory
        refuse_problems(step.problems, device)
        self._refuse_oversize()
        self.captured: CapturedSteps[DraftBinding] | None = None
        self._uncaptured = None
        session_config = replace(
            session_config, profile_prefix=""
        )  # Its profile would replace the decoder's.
        # Buffers that are swapped or resized in every step would not recur.
        capture = device.provider.capture if fit.in_place else None
        entries = device.tuned_matmul_entries(session_config) if step.tuned_matmuls else {}
        try:
            if capture and step.why_uncaptured:
                raise ProviderError(f"Its {step.why_uncaptured}.")
            self.session = device.session(step.graph, session_config, capture is not None, entries)
        except ProviderError as reason:
            if not capture:
                raise
            self.session, capture = (
                device.session(step.graph, session_config, entries=entries),
                None,
            )
            _warn_uncaptured(str(reason))
        if capture:
            self.captured, self._uncaptured = CapturedSteps(self.session, capture), run_options()
        self._has_room_to_capture = True
        self._bindings: dict[Hashable, DraftBinding] = {}
        # By the rows of the cache buffers. The bindings that use them keep them alive.
        self._buffers = weakref.WeakValueDictionary[Hashable, DraftBuffers]()

    def draft(
        self, cache: Cache, position: int, token: int, hidden: NDArray[Any], count: int
    ) -> list[int]:
        """The `count` tokens that the assistant expects after `token`, which is at `position`.

        The cache must hold every earlier position, in blocks of its own. Later rows are ignored.
        """
        count = min(count, KEPT_DRAFTS)
        views, starts = self._read_from(cache)
        rows = tuple(view.past_rows for view in views)
        buffers = self._buffers.get(rows) or DraftBuffers(
            self._fit, self._step.angle_dtype, rows, self._memory, self._device
        )
        self._buffers[rows] = buffers
        steps = [self._bound_step(views, buffers, turn) for turn in range(min(count, 2))]
        buffers.stage(token, hidden, position, starts)
        for buffer, words in buffers.uploads:
            self._memory.write(buffer, words)
        for index in range(count):
            step = steps[index % 2]
            if isinstance(step, DraftBinding):
                self.session.run_with_iobinding(step.io, self._uncaptured)
            elif self.captured is not None:
                self.captured.run(step)
        newest_first = self._memory.read(buffers.drafts_after(count)).ravel()[:count].tolist()
        # A kernel that failed unreported leaves whatever the buffer held.
        return list(takewhile(lambda id_: 0 <= id_ < self._fit.vocab_size, newest_first[::-1]))

    def close(self) -> None:
        if self.captured is not None:
            self.captured.close()
        self._bindings.clear()
        del self.session, self.captured

    def _read_from(self, cache: Cache) -> tuple[list[View], list[int]]:
        """The cache buffers that the assistant reads, and the first position in each."""
        views, groups = cache.views(0), [read.group for read in self._fit.reads]
        return [views[group] for group in groups], [cache.places[group].start for group in groups]

    def _bound_step(
        self, views: Sequence[View], buffers: DraftBuffers, turn: int
    ) -> DraftBinding | CapturedStep[DraftBinding]:
        key = _key(views, turn)
        if self.captured is not None and (found := self.captured.find(key)):
            return found
        binding = self._bindings.get(key) or DraftBinding(self.session, buffers, views, turn)
        if self.captured is not None and self._has_room_to_capture:
            if self.captured.make_room():
                return self.captured.add(key, binding, [view.block for view in views])
            self._has_room_to_capture = False
            _warn_uncaptured(
                f"The provider holds {len(self.captured)} graphs and cannot release any, so drafts "
                "on new buffers are not captured until the model is reloaded."
            )
        if key not in self._bindings:
            self._bindings = dict([*list(self._bindings.items())[-_KEPT_BINDINGS:], (key, binding)])
        return binding

    def _refuse_oversize(self) -> None:
        needed, device = self._step.graph.weight_bytes, self._device
        free = None if device is HOST else device.room_for_weights()
        if free is not None and needed > free:
            raise OutOfMemoryError(
                f"The drafter and its copy of the model's embeddings take {format_bytes(needed)}, "
                f"and {format_bytes(free)} is free on {device.description}. Use a lower precision, "
                "or leave the drafter out."
            )
