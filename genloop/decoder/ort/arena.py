"""Keeps onnxruntime's memory arena from growing beyond what the largest prefill step needs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnxruntime as ort

from genloop.decoder.inputs import ForwardBatch
from genloop.providers.device import Device, SessionConfig
from genloop_kv import GroupView


def has_room_for_scales(free_bytes: int | None, weight_bytes: int) -> bool:
    """Return whether there is device memory for a transposed copy of MoE quantization scales.

    onnxruntime makes that copy if its weight prepacking is enabled, which speeds up prefill. If
    `free_bytes` is None (unknown), return False.
    """
    # Without the copy, every prefill step transposes the scales. The copy is about a ninth of the
    # size of the experts' weights, so asking for half of the model's size leaves a margin.
    return free_bytes is not None and 2 * free_bytes > weight_bytes


def prefill_session_config(
    user_config: SessionConfig, device: Device, weight_bytes: int
) -> SessionConfig:
    """Return the options for a prefill-only session. Options set in `user_config` take priority."""
    is_roomy = has_room_for_scales(device.free_bytes(), weight_bytes)
    return replace(
        user_config,
        session_options={
            "session.disable_prepacking": str(int(not is_roomy)),
            **user_config.session_options,
        },
        provider_options={
            "arena_extend_strategy": "kSameAsRequested",
            **user_config.provider_options,
        },
    )


class ArenaShrinker:
    """Decides after which prefill steps onnxruntime should free its unused GPU memory.

    onnxruntime's allocator, the arena, keeps freed memory for reuse, but never merges its regions.
    If a 512-token step follows a 256-token step, the arena allocates larger regions, and the old
    ones go to waste. Shrinking the arena after the larger step frees them.
    """

    def __init__(self, arena_name: str) -> None:
        """`arena_name` says which device's arena to shrink, such as "gpu:0"."""
        self._shrink_options = ort.RunOptions()
        self._shrink_options.add_run_config_entry(
            "memory.enable_memory_arena_shrinkage", arena_name
        )
        # The sizes of the step whose memory the arena now holds, or None if it holds none.
        self._held_sizes: tuple[int, ...] | None = None

    @contextmanager
    def run_options_for(
        self, step: ForwardBatch, views: Sequence[GroupView]
    ) -> Iterator[ort.RunOptions | None]:
        """Yield the onnxruntime run options for `step`, which must run inside the `with` block.

        The value is either options that free the arena's unused memory after the step, or None to
        keep that memory for reuse. `views` describes the step's KV cache buffers.
        """
        # A step's working memory grows with its tokens, its attention scores and its logits.
        tokens, rows = step.tokens.size, max(view.present_rows for view in views)
        sizes, held = (tokens, tokens * rows, step.num_logits), self._held_sizes
        if held and all(size <= room for size, room in zip(sizes, held, strict=True)):
            yield None
            return
        # Also shrink between a long prompt's chunks. The next chunk attends to more tokens, and so
        # would outgrow this chunk's regions.
        goes_on = step.caches[0].length + tokens < step.sequence_length
        self._held_sizes = (0, 0, 0)  # If the step fails, the next one clears up after it.
        yield self._shrink_options if held or goes_on else None
        self._held_sizes = None if held or goes_on else sizes
