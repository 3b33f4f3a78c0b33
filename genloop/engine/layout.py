"""From a plan to the cache manager's descriptions, and the step sizes that go with them."""

from dataclasses import dataclass

from genloop.providers.table import Provider
from genloop_kv import STORAGE_TYPES, Full, GraphWindow, GroupSpec, Retention, TensorSpec, Window
from genloop_models.plan import CacheGroup, Plan

LONGEST_DRAFT = 15
_SHORTEST_AUTOMATIC_CHUNK = 32


@dataclass(frozen=True)
class Layout:
    groups: tuple[GroupSpec, ...]
    context_length: int
    chunk: int
    checkpoint_interval: int
    score_cells: int | None  # Tokens times length that a step may cover, if the chunk is automatic.

    def chunk_at(self, length: int) -> int:
        """Shorter steps at great lengths keep the attention scores within their budget."""
        if self.score_cells is None or self.score_cells >= self.chunk * length:
            return self.chunk
        fitting = 1 << max((self.score_cells // length).bit_length() - 1, 0)
        return min(max(fitting, _SHORTEST_AUTOMATIC_CHUNK), self.chunk)


def make_layout(
    plan: Plan, provider: Provider, context_length: int, chunk: int | None, image_tokens: int
) -> Layout:
    program, cells = plan.programs.get("prefill", plan.programs["decoder"]), None
    if chunk is None:
        chunk = program.tokens or provider.prefill_chunk
        if program.logit_rows == "all" and not program.tokens:
            chunk = min(chunk, max(provider.score_bytes // (plan.vocab_size * 4), 1))
        if program.score_heads:
            itemsize = STORAGE_TYPES[plan.groups[0].tensors[0].dtype].itemsize
            cells = provider.score_bytes // (program.score_heads * itemsize)
    chunk = min(chunk, context_length, provider.longest_step or chunk)
    slack = max(chunk, image_tokens, LONGEST_DRAFT + 1)

    def retention(group: CacheGroup) -> Retention:
        if group.window and group.retention == "graph":
            return GraphWindow(group.window, group.fixed_rows or group.window)
        if group.window:
            size = min(group.window, context_length)
            return Window(size, slack, margin=min(max(chunk // 4, 4), 32))
        limit = group.fixed_rows or context_length
        return Full(provider.growth_rows, limit, fixed=group.fixed_rows is not None)

    groups = tuple(
        GroupSpec(
            tuple(TensorSpec(t.past, t.heads, t.head_size, t.dtype) for t in group.tensors),
            retention(group),
            group.update == "swap",
            group.packed,
            # Static caches leave it to the operator whether unused rows are read.
            group.read_whole or group.fixed_rows is not None,
        )
        for group in plan.groups
    )
    interval = 4 * max(chunk, *(group.window or 0 for group in plan.groups))
    return Layout(groups, context_length, chunk, interval, cells)
