"""Describes a model's KV cache tensors in the form that the `genloop_kv` allocator takes."""

from genloop.engine.limits import StepLimits, window_slack
from genloop.providers.table import Provider
from genloop_kv import (
    FullRetention,
    GraphWindowRetention,
    GroupSpec,
    Retention,
    StateRetention,
    TensorSpec,
    WindowRetention,
)
from genloop_models.planning.plan import CacheGroup, Plan

_GROWTH_ROWS = 256  # Each new size costs a copy, and perhaps the capture of a graph.
_FUSED_GROWTH_ROWS = 128


def cache_specs(plan: Plan, limits: StepLimits, provider: Provider) -> tuple[GroupSpec, ...]:
    return tuple(_group_spec(group, limits, provider) for group in plan.groups)


def _group_spec(group: CacheGroup, limits: StepLimits, provider: Provider) -> GroupSpec:
    # Static caches leave it to the operator whether unused rows are read.
    read_whole = group.read_whole or group.fixed_rows is not None
    slows_decoding = read_whole and not limits.is_fused
    growth = provider.growth_rows
    if group.window or not slows_decoding:
        growth = min(growth, _FUSED_GROWTH_ROWS if limits.is_fused else _GROWTH_ROWS)
    return GroupSpec(
        tuple(TensorSpec(t.past, t.heads, t.head_size, t.dtype) for t in group.tensors),
        _retention(group, limits.context_length, growth, provider.window_row_multiple),
        group.update == "swap",
        group.exact_rows,
        read_whole,
        lookahead_rows=0 if slows_decoding else GroupSpec.lookahead_rows,
        packs_tensors=provider.binds_at_offsets,
    )


def _retention(group: CacheGroup, context_length: int, growth: int, row_multiple: int) -> Retention:
    """Return the rules for how many tokens a group of layers keeps in its KV cache buffers.

    A group has layers of one kind: full-attention, sliding-window or recurrent. When a buffer runs
    out of room, it grows by at least `growth` tokens. A sliding window's buffer holds a multiple of
    `row_multiple` tokens.
    """
    if group.retention == "state":
        return StateRetention()
    if group.window and group.retention == "graph":
        return GraphWindowRetention(group.window, group.fixed_rows or group.window)
    if group.window:
        size = min(group.window, context_length)
        slack = window_slack(size)
        margin = slack // 4
        slack += -(size - 1 + margin + slack) % row_multiple
        return WindowRetention(size, slack, margin, growth, row_multiple)
    max_rows = group.fixed_rows or context_length
    return FullRetention(growth, max_rows, is_fixed_size=group.fixed_rows is not None)
