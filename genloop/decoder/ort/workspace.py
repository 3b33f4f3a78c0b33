"""Keeping the working memory of a session that reads prompts to what its largest step needs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnxruntime as ort

from genloop.decoder.inputs import ForwardBatch
from genloop_kv import View


def has_room_for_scales(free_bytes: int | None, weight_bytes: int) -> bool:
    """Whether a session may copy the experts' scales, given what is free beside the weights.

    The copy is a ninth of the experts' size. It spares transposing them in each step of a prompt.
    """
    return free_bytes is not None and 2 * free_bytes > weight_bytes


class Workspace:
    """Decides after which steps onnxruntime's arena is emptied.

    The arena keeps every region that it has allocated, and cannot join them. Smaller steps reuse
    the regions of a larger one. A larger step adds new regions beside the old, so the arena is
    emptied after it, and before the next chunk of a prompt that will be larger still.
    """

    def __init__(self, arena: str) -> None:
        """`arena` is onnxruntime's name for the device."""
        self._emptying = ort.RunOptions()
        self._emptying.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena)
        self._holds: tuple[int, ...] | None = None  # The sizes of the step that filled it.

    @contextmanager
    def sized_for(
        self, step: ForwardBatch, views: Sequence[View]
    ) -> Iterator[ort.RunOptions | None]:
        """Yields the options to run the step with."""
        tokens, rows = step.tokens.size, max(view.present_rows for view in views)
        sizes, held = (tokens, tokens * rows, step.num_logits), self._holds
        if held and all(size <= room for size, room in zip(sizes, held, strict=True)):
            yield None
            return
        goes_on = step.caches[0].length + tokens < step.sequence_length
        self._holds = (0, 0, 0)  # If the step fails, the next one clears up after it.
        yield self._emptying if held or goes_on else None
        self._holds = None if held or goes_on else sizes
