"""From a plan's cache tensors to the descriptions that the cache manager allocates by."""

from genloop.engine.limits import StepLimits
from genloop_kv import Full, GraphWindow, GroupSpec, Retention, TensorSpec, Window
from genloop_models.planning.plan import CacheGroup, Plan


def cache_specs(plan: Plan, limits: StepLimits, growth_rows: int) -> tuple[GroupSpec, ...]:
    """`growth_rows` is the least by which a full-length buffer grows."""
    return tuple(
        GroupSpec(
            tuple(TensorSpec(t.past, t.heads, t.head_size, t.dtype) for t in group.tensors),
            _retention(group, limits, growth_rows),
            group.update == "swap",
            group.exact_rows,
            # Static caches leave it to the operator whether unused rows are read.
            group.read_whole or group.fixed_rows is not None,
        )
        for group in plan.groups
    )


def _retention(group: CacheGroup, limits: StepLimits, growth_rows: int) -> Retention:
    if group.window and group.retention == "graph":
        return GraphWindow(group.window, group.fixed_rows or group.window)
    if group.window:
        size = min(group.window, limits.context_length)
        return Window(size, slack=limits.longest_step, margin=min(max(limits.chunk // 4, 4), 32))
    limit = group.fixed_rows or limits.context_length
    return Full(growth_rows, limit, fixed=group.fixed_rows is not None)
