"""Limits on a step's length, derived from the model's graphs, the provider and the load options."""

from dataclasses import dataclass

from genloop.decoder.inputs import LONGEST_FUSED_STEP
from genloop.providers.table import Provider
from genloop_kv import STORAGE_TYPES
from genloop_models.planning.plan import Plan

LONGEST_DRAFT = 15
_SHORTEST_AUTOMATIC_CHUNK = 32
_HEADS_IF_UNKNOWN = 32
_SCORED_BYTES = 64 << 20
_SIZE_INTERVAL = 256  # The gap between step sizes, once they are too large to double.
_MOST_SLACK = 128
# With fused decoding, the memory that a prefill step's attention scores and mask may take.
_FUSED_SCORE_BYTES = 768 << 20
_MASK_BYTES = 7  # For each query and key: a boolean, a float32, and a 16-bit copy of that.
# Tokens. This covers the generation prompt that a chat template adds, and drops in later turns.
_PROMPT_TAIL = 8


def window_slack(window: int) -> int:
    """Return how many spare rows a sliding-window buffer has for new tokens.

    When the spare rows run out, the window is copied back to the front of the buffer. There are
    always enough spare rows for the longest speculative draft.
    """
    return min(max(window // 4, LONGEST_DRAFT + 1), _MOST_SLACK)


@dataclass(frozen=True)
class StepLimits:
    """The numbers and flags that scheduling needs to know about a model."""

    context_length: int
    chunk: int  # The most prompt tokens in one step.
    longest_step: int  # The most tokens in any step: a chunk, a whole image or a draft.
    checkpoint_interval: int  # Tokens between the cache checkpoints of a long prefill.
    scored_rows: int  # The most rows of logits in a step that scores every token.
    batches: bool = False  # Whether sequences of different lengths can share a forward call.
    batches_prompts: bool = False  # Whether short prompts can share a prefill call.
    is_fused: bool = False  # Steps of a few tokens run on genloop's own kernels.
    lean_step: int = _MOST_SLACK  # The longest step for which no window's buffer has to widen.
    # The budget for attention scores, as new tokens times total length. None if there is none.
    score_cells: int | None = None
    step_sizes: tuple[int, ...] = ()  # If there are any, a step is padded to the next of them.
    pads: bool = True  # If false, a long step is cut down to one of `step_sizes`.
    evens_prompt_steps: bool = False  # A prompt's steps are padded to an even number of tokens.
    # The step length of a fixed-shape graph. The decoder pads to it.
    fixed_tokens: int | None = None
    position_limit: int | None = None  # The rows of a fixed-shape graph's cache.
    last_logits_only: bool = False  # The graph gives logits for its last token alone.
    chunks_after_past: bool = True  # If false, only a first step may have several tokens.
    can_undo_steps: bool = True  # If false, the graph evicts rows, so no draft is tried.
    # When a sequence grows past one of these lengths, all its keys change, as with LongRoPE.
    rope_thresholds: tuple[int, ...] = ()
    has_state: bool = False  # The cache has recurrent or convolution state, which cannot be cut.
    prompt_tail: int = 0  # State is checkpointed this many tokens before a prompt's end.

    def next_chunk(
        self, start: int, stop: int, length: int, all_logits: bool = False, most: int | None = None
    ) -> int:
        """Return the number of tokens in the prefill step that begins at position `start`.

        `length` is the whole sequence's length. `stop` is a position at which a step should end,
        for example to checkpoint the KV cache. `all_logits` says that every token's logits are
        wanted. `most` is an optional extra limit on the number of tokens.
        """
        chunk = min(self.chunk_at(min(length, start + self.chunk)), most or self.chunk)
        if longest := self._graph_limit(start, all_logits):
            count = min(length - start, chunk, longest)
            # A padded step's last logits would be the padding's, so the last token runs alone.
            if self._hides_logits(count):
                count -= 1
            return 1 if self._hides_logits(count) else count
        if self.step_sizes:
            # Attention is also tuned for each past length, so the past grows by whole chunks.
            count = min(stop - start, chunk)
            if self.pads or count <= LONGEST_DRAFT:
                return count
            return max(size for size in self.step_sizes if size <= count)
        # The short chunk goes first, so that the prompt's end can be rewound a whole chunk.
        return (stop - start) % chunk or chunk

    def longest_draft(self, position: int) -> int:
        """Return how many draft tokens can be verified together with the token at `position`."""
        if not self.can_undo_steps:
            return 0
        longest = self._graph_limit(position, all_logits=True) or 1 + LONGEST_DRAFT
        end = min([self.context_length, *(at for at in self.rope_thresholds if at > position)])
        return min(end - position - 1, longest - 1, LONGEST_DRAFT)

    def padding(self, start: int, count: int) -> int:
        """Return how many padding tokens bring a step up to the next length in `step_sizes`.

        The step has `count` tokens and begins at position `start`. Return 0 if padding would exceed
        the context length.
        """
        size = next((size for size in self.step_sizes if size >= count), count)
        return size - count if self.pads and start + size <= self.context_length else 0

    def prompt_padding(self, start: int, count: int) -> int:
        """Return the padding for a prefill step of `count` tokens that begins at `start`.

        On the CPU, steps are padded to an even length, so that results do not depend on how the
        prompt was chunked. onnxruntime's CPU kernels process rows in pairs, and round an unpaired
        row differently.

        If the model decodes on genloop's fused kernels, long steps are padded to whole matmul
        tiles. That costs little, and cuBLAS takes milliseconds to choose kernels for each new
        length.
        """
        if self.is_fused and self.pads and not self.step_sizes and count > LONGEST_FUSED_STEP:
            size = count + -count % (128 if count > 512 else 64 if count > 32 else 32)
            return size - count if size <= min(self.chunk, self.context_length - start) else 0
        has_room = count < min(self.longest_step, self.context_length - start)
        return count % 2 if self.evens_prompt_steps and has_room else self.padding(start, count)

    def chunk_at(self, length: int) -> int:
        """Return the longest prefill chunk whose attention scores fit their memory budget.

        `length` is the number of positions that the chunk attends to.
        """
        if self.score_cells is None or self.score_cells >= self.chunk * length:
            return self.chunk
        fitting = 1 << max((self.score_cells // length).bit_length() - 1, 0)
        return min(max(fitting, _SHORTEST_AUTOMATIC_CHUNK), self.chunk)

    def _graph_limit(self, start: int, all_logits: bool) -> int | None:
        """Return the ONNX graph's limit on the tokens in a step that begins at position `start`.

        None means that there is no limit. `all_logits` says that every token's logits are wanted.
        """
        if (start and not self.chunks_after_past) or (all_logits and self.last_logits_only):
            return 1
        # A chunk that is padded to the fixed length must still end inside the cache.
        limit = self.position_limit
        if self.fixed_tokens and limit and start + self.fixed_tokens > limit:
            return 1
        return self.fixed_tokens

    def _hides_logits(self, count: int) -> bool:
        """Return whether padding a step of `count` tokens would lose its last token's logits.

        That happens if a fixed-shape ONNX graph outputs logits only for its last position.
        """
        return self.last_logits_only and 1 < count < (self.fixed_tokens or 0)


def step_limits(
    plan: Plan,
    provider: Provider,
    context_length: int,
    chunk: int | None,
    image_tokens: int,
    is_fused: bool = False,
) -> StepLimits:
    """Work out a model's limits on the number of tokens in a step.

    `chunk` is the prefill chunk size, from the load option `prefill_chunk`. If `chunk` is None, a
    size is chosen to fit memory budgets. `image_tokens` is the most tokens in one image, which must
    fit in one step. `is_fused` says that short steps run on genloop's fused kernels.
    """
    program = plan.programs.get("prefill", plan.programs["decoder"])
    score_cells = None
    if chunk is None:
        chunk = program.tokens or provider.prefill_chunk
        if program.logit_rows == "all" and not program.tokens:
            chunk = min(chunk, max(provider.score_bytes // (plan.vocab_size * 4), 1))
        score_cells = _score_cells(plan, provider, program.score_heads, is_fused)
    chunk = min(chunk, context_length, provider.longest_step or chunk)
    longest = max(chunk, image_tokens, LONGEST_DRAFT + 1)
    pads = _takes_padding(plan) and not plan.has_state  # Padding would enter the state.
    has_sizes = provider.capabilities.pads_steps and _takes_padding(plan)
    # In the CPU's graphs, a KV-shared layer would attend to the padding.
    has_donors = any(layer.donor is not None for layer in plan.layers)
    can_even = pads and plan.chunks_after_past and not has_donors
    gives_hidden = any(output.role == "every_hidden" for output in program.outputs)
    windows = [min(group.window, context_length) for group in plan.groups if group.window]
    return StepLimits(
        context_length,
        chunk,
        longest,
        checkpoint_interval=4 * max(chunk, *(group.window or 0 for group in plan.groups)),
        scored_rows=max(_SCORED_BYTES // (plan.vocab_size * 4), 2),
        batches=is_fused or provider.batches(plan),
        batches_prompts=provider.batches(plan)
        and pads
        and not (has_sizes or gives_hidden or "prefill" in plan.programs),
        is_fused=is_fused,
        lean_step=min(map(window_slack, windows), default=_MOST_SLACK),
        score_cells=score_cells,
        step_sizes=_step_sizes(chunk, longest, pads) if has_sizes else (),
        pads=pads,
        evens_prompt_steps=can_even and provider.pairs_rows,
        fixed_tokens=program.tokens,
        position_limit=plan.position_limit,
        last_logits_only=program.logit_rows == "last",
        chunks_after_past=plan.chunks_after_past,
        can_undo_steps=not any(g.window and g.retention == "graph" for g in plan.groups),
        rope_thresholds=plan.rope_thresholds,
        has_state=plan.has_state,
        prompt_tail=min(chunk, _PROMPT_TAIL) if plan.has_state else 0,
    )


def _score_cells(plan: Plan, provider: Provider, score_heads: int, is_fused: bool) -> int | None:
    """Return the limit on the size of one attention head's score matrix in a step.

    The size is the number of queries times the number of keys. None means that there is no limit.
    `score_heads` is the number of heads whose score matrices are in memory at once.
    """
    itemsize = STORAGE_TYPES[plan.activation_dtype].itemsize
    if provider.holds_all_scores:
        heads = max(layer.heads for layer in plan.layers) or _HEADS_IF_UNKNOWN
        return provider.score_bytes // (heads * (4 + itemsize))
    if is_fused and score_heads:  # Softmax reads one tensor of scores and writes another.
        return _FUSED_SCORE_BYTES // (2 * score_heads * itemsize + _MASK_BYTES)
    return provider.score_bytes // (score_heads * itemsize) if score_heads else None


def _takes_padding(plan: Plan) -> bool:
    """Return whether a step can be padded without affecting its tokens or later steps."""
    program = plan.programs["decoder"]
    gives_last_rows = any(feed.role == "num_logits_to_keep" for feed in program.feeds)
    # Padding could run past the end of the RoPE table that serves up to a RoPE threshold.
    if program.tokens or program.logit_rows == "last" or gives_last_rows or plan.rope_thresholds:
        return False
    return not any(group.exact_rows or group.retention == "graph" for group in plan.groups)


def _step_sizes(chunk: int, longest: int, pads: bool) -> tuple[int, ...]:
    """Return the allowed step lengths for a provider that tunes its kernels for each length.

    `chunk` is the prefill chunk size, and `longest` is the most tokens in any step. `pads` says
    that steps can be padded. Without padding, every short length is allowed too.
    """
    doubling = (1 << power for power in range(2, _SIZE_INTERVAL.bit_length()))
    sizes = {1, *doubling, *range(_SIZE_INTERVAL, longest, _SIZE_INTERVAL), chunk, longest}
    if not pads:  # What is left of a prompt then takes one step, and a draft may have any length.
        sizes |= {*range(1, LONGEST_DRAFT + 1)}
    return tuple(sorted(size for size in sizes if size <= longest))
