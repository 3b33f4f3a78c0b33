"""Limits onnxruntime's working memory for prefill to what the largest step needs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnxruntime as ort

from genloop.decoder.inputs import ForwardBatch
from genloop.providers.device import Device, SessionConfig
from genloop_kv import GroupView


def has_room_for_scales(free_bytes: int | None, weight_bytes: int) -> bool:
    """Return whether onnxruntime has room to keep a transposed copy of MoE quantization scales.

    The copy speeds up prefill. Return False if the free memory is unknown (None).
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
    """Decides after which steps onnxruntime should free the unused memory in its arena.

    By default, the arena never frees or merges its regions. A step that outgrows the old regions
    adds new ones, and the old ones go to waste. So unused memory is freed after such a step. It is
    also freed between prefill chunks, since each chunk needs more memory than the last.
    """

    def __init__(self, arena_name: str) -> None:
        """`arena_name` says which device's arena to shrink, such as "gpu:0"."""
        self._shrink_options = ort.RunOptions()
        self._shrink_options.add_run_config_entry(
            "memory.enable_memory_arena_shrinkage", arena_name
        )
        self._held_sizes: tuple[int, ...] | None = None  # The sizes of the step that filled it.

    @contextmanager
    def run_options_for(
        self, step: ForwardBatch, views: Sequence[GroupView]
    ) -> Iterator[ort.RunOptions | None]:
        """Return a context manager that gives the onnxruntime run options for one prefill step.

        The options make onnxruntime free its unused memory after the step. To keep that memory for
        reuse, the context manager gives None. `views` describes the step's KV cache buffers.
        """
        # A step's working memory grows with its tokens, its attention scores and its logits.
        tokens, rows = step.tokens.size, max(view.present_rows for view in views)
        sizes, held = (tokens, tokens * rows, step.num_logits), self._held_sizes
        if held and all(size <= room for size, room in zip(sizes, held, strict=True)):
            yield None
            return
        goes_on = step.caches[0].length + tokens < step.sequence_length
        self._held_sizes = (0, 0, 0)  # If the step fails, the next one clears up after it.
        yield self._shrink_options if held or goes_on else None
        self._held_sizes = None if held or goes_on else sizes
