"""Keeps a prefill session's working memory down to what its largest step needs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnxruntime as ort

from genloop.decoder.inputs import ForwardBatch
from genloop.providers.device import Device, SessionConfig
from genloop_kv import View


def has_room_for_scales(free_bytes: int | None, weight_bytes: int) -> bool:
    """Return whether there is memory to prepack an MoE model's expert quantization scales.

    The prepacked scales take a ninth as much memory as the experts. Without prepacking, onnxruntime
    transposes the scales in every prefill step.
    """
    return free_bytes is not None and 2 * free_bytes > weight_bytes


def prompt_session_config(given: SessionConfig, device: Device, weight_bytes: int) -> SessionConfig:
    """Return the options for a prefill-only session. Options set in `given` take priority."""
    is_roomy = has_room_for_scales(device.free_bytes(), weight_bytes)
    return replace(
        given,
        session={"session.disable_prepacking": str(int(not is_roomy)), **given.session},
        provider={"arena_extend_strategy": "kSameAsRequested", **given.provider},
    )


class Workspace:
    """Decides when to empty onnxruntime's memory arena.

    The arena keeps every region that it has allocated, and cannot merge regions. A small step
    reuses the regions of an earlier, larger step. A step that is larger than the earlier steps adds
    new regions beside the old, so the arena is emptied afterwards. The arena is also emptied
    between prefill chunks, because each chunk needs more memory than the last.
    """

    def __init__(self, arena: str) -> None:
        """Set up the management of one device's memory arena.

        `arena` is onnxruntime's name for the device, such as "gpu:0".
        """
        self._emptying = ort.RunOptions()
        self._emptying.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena)
        self._holds: tuple[int, ...] | None = None  # The sizes of the step that filled it.

    @contextmanager
    def sized_for(
        self, step: ForwardBatch, views: Sequence[View]
    ) -> Iterator[ort.RunOptions | None]:
        """Yield the onnxruntime run options to use for this step.

        If the memory arena should be emptied after the step, the options request that. Otherwise
        None is yielded. `views` describes the KV cache buffers, whose size affects the step's
        memory use.
        """
        tokens, rows = step.tokens.size, max(view.present_rows for view in views)
        sizes, held = (tokens, tokens * rows, step.num_logits), self._holds
        if held and all(size <= room for size, room in zip(sizes, held, strict=True)):
            yield None
            return
        goes_on = step.caches[0].length + tokens < step.sequence_length
        self._holds = (0, 0, 0)  # If the step fails, the next one clears up after it.
        yield self._emptying if held or goes_on else None
        self._holds = None if held or goes_on else sizes
