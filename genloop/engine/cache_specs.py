"""From a plan's cache tensors to the descriptions that the cache manager allocates by."""

from genloop.engine.limits import StepLimits
from genloop.providers.table import Provider
from genloop_kv import Full, GraphWindow, GroupSpec, Retention, State, TensorSpec, Window
from genloop_models.planning.plan import CacheGroup, Plan


def cache_specs(plan: Plan, limits: StepLimits, provider: Provider) -> tuple[GroupSpec, ...]:
    return tuple(
        GroupSpec(
            tuple(TensorSpec(t.past, t.heads, t.head_size, t.dtype) for t in group.tensors),
            _retention(group, limits, provider),
            group.update == "swap",
            group.exact_rows,
            # Static caches leave it to the operator whether unused rows are read.
            group.read_whole or group.fixed_rows is not None,
        )
        for group in plan.groups
    )


def _retention(group: CacheGroup, limits: StepLimits, provider: Provider) -> Retention:
    if group.retention == "state":
        return State()
    if group.window and group.retention == "graph":
        return GraphWindow(group.window, group.fixed_rows or group.window)
    if group.window:
        size = min(group.window, limits.context_length)
        margin = min(max(limits.chunk // 4, 4), 32)
        rows = Window(size, limits.longest_step, margin).capacity(0)
        return Window(size, limits.longest_step + -rows % provider.window_row_multiple, margin)
    limit = group.fixed_rows or limits.context_length
    return Full(provider.growth_rows, limit, fixed=group.fixed_rows is not None)
