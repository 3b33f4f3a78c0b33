"""From a plan to the cache manager's descriptions, and the step sizes that go with them."""

from dataclasses import dataclass

from genloop.providers.table import Provider
from genloop_kv import STORAGE_TYPES, Full, GraphWindow, GroupSpec, Retention, TensorSpec, Window
from genloop_models.planning.plan import CacheGroup, Plan

LONGEST_DRAFT = 15
_SHORTEST_AUTOMATIC_CHUNK = 32
_HEADS_IF_UNKNOWN = 32
_SIZE_INTERVAL = 256  # Between step sizes, once they are too large to double.


@dataclass(frozen=True)
class Layout:
    groups: tuple[GroupSpec, ...]
    context_length: int
    chunk: int
    checkpoint_interval: int
    score_cells: int | None  # Tokens times length that a step may cover, if the chunk is automatic.
    step_sizes: tuple[int, ...] = ()  # If there are any, a step is padded to the next of them.

    def padding(self, start: int, count: int) -> int:
        """For a step of `count` tokens. Positions past the context's end do not exist."""
        size = next((size for size in self.step_sizes if size >= count), count)
        return size - count if start + size <= self.context_length else 0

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
        itemsize = STORAGE_TYPES[plan.activation_dtype].itemsize
        if provider.holds_all_scores:
            heads = max(layer.heads for layer in plan.layers) or _HEADS_IF_UNKNOWN
            cells = provider.score_bytes // (heads * (4 + itemsize))
        elif program.score_heads:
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
            group.exact_rows,
            # Static caches leave it to the operator whether unused rows are read.
            group.read_whole or group.fixed_rows is not None,
        )
        for group in plan.groups
    )
    interval = 4 * max(chunk, *(group.window or 0 for group in plan.groups))
    pads = provider.capabilities.pads_steps and _takes_padding(plan)
    sizes = _step_sizes(chunk, slack) if pads else ()
    return Layout(groups, context_length, chunk, interval, cells, sizes)


def _takes_padding(plan: Plan) -> bool:
    """Whether filler can follow a step's tokens, unseen by them and by later steps."""
    program = plan.programs["decoder"]
    gives_last_rows = any(feed.role == "num_logits_to_keep" for feed in program.feeds)
    if program.tokens or program.logit_rows == "last" or gives_last_rows:
        return False
    return not any(group.exact_rows or group.retention == "graph" for group in plan.groups)


def _step_sizes(chunk: int, longest: int) -> tuple[int, ...]:
    doubling = (1 << power for power in range(2, _SIZE_INTERVAL.bit_length()))
    sizes = {1, *doubling, *range(_SIZE_INTERVAL, longest, _SIZE_INTERVAL), chunk, longest}
    return tuple(sorted(size for size in sizes if size <= longest))
