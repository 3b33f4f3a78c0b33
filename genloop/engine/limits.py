"""Works out how many tokens a forward pass may have, for a given model and execution provider."""

from dataclasses import dataclass

from genloop.decoder.inputs import MAX_FUSED_STEP_TOKENS
from genloop.providers.table import Provider
from genloop_kv import STORAGE_TYPES
from genloop_models.planning.plan import Plan

LONGEST_DRAFT = 15
_SHORTEST_AUTOMATIC_CHUNK = 32
_HEADS_IF_UNKNOWN = 32
_SCORING_LOGITS_BYTES = 64 << 20
_SIZE_INTERVAL = 256  # The gap between step sizes, once they are too large to double.
_MAX_SLACK = 128
# With fused decoding, the memory that a prefill step's attention scores and mask may take.
_FUSED_SCORE_BYTES = 768 << 20
_MASK_BYTES = 7  # For each query and key: a boolean, a float32, and a 16-bit copy of that.
_PROMPT_TAIL_TOKENS = 8  # Covers a chat template's generation prompt, which later turns drop.


def window_slack(window: int) -> int:
    """Return how many tokens of spare room to give the KV buffer of a sliding-window layer.

    New tokens are appended in the spare room. When that room runs out, the last `window` tokens are
    moved to the buffer's front. The room is always enough for the longest speculative draft.
    """
    return min(max(window // 4, LONGEST_DRAFT + 1), _MAX_SLACK)


@dataclass(frozen=True)
class StepLimits:
    """Limits on a model's forward steps, such as the context length and the prefill chunk size."""

    context_length: int
    chunk_size: int  # The most prompt tokens in one step.
    longest_step: int  # The most tokens in any step: a chunk, a whole image or a draft.
    checkpoint_interval: int  # Tokens between the KV cache snapshots of a long prefill.
    max_logit_rows: int  # The most rows of logits in a step that scores every token.
    can_batch: bool = False  # Whether sequences of different lengths can share a forward call.
    can_batch_prompts: bool = False  # Whether short prompts can share a prefill call.
    is_fused: bool = False  # Steps of a few tokens run on genloop's fused GPU kernels.
    low_memory_step: int = _MAX_SLACK  # The longest step for which no window's buffer has to widen.
    # The budget for attention scores, as new tokens times total length. None if there is none.
    max_attention_scores: int | None = None
    step_sizes: tuple[int, ...] = ()  # If there are any, a step is padded to the next of them.
    can_pad: bool = True  # If false, a long step is cut down to one of `step_sizes`.
    pads_prompt_to_even: bool = False  # Applies to each prefill step's number of tokens.
    fixed_step_size: int | None = None  # Of a fixed-shape graph. The decoder pads steps to it.
    position_limit: int | None = None  # The rows of a fixed-shape graph's cache.
    last_logits_only: bool = False  # The graph gives logits for its last token alone.
    chunks_after_past: bool = True  # If false, only a first step may have several tokens.
    can_undo_steps: bool = True  # If false, the graph evicts rows, so no draft is tried.
    # When a sequence grows past one of these lengths, all its keys change, as with LongRoPE.
    rope_thresholds: tuple[int, ...] = ()
    has_recurrent_state: bool = False  # Or convolution state. Neither can be truncated.
    prompt_tail_tokens: int = 0  # State is snapshotted this many tokens before a prompt's end.

    def next_chunk_size(
        self,
        start: int,
        stop: int,
        sequence_length: int,
        all_logits: bool = False,
        max_tokens: int | None = None,
    ) -> int:
        """Return the number of tokens in the prefill chunk that begins at position `start`.

        The chunk has at most `max_tokens` tokens, and ends at or before position `stop`. However,
        `stop` is ignored if the ONNX graph dictates the step's size, as a fixed-shape graph does.

        Set `all_logits` if every token's logits are needed. An ONNX graph that outputs only its
        last token's logits must then run one token at a time.
        """
        num_keys = min(sequence_length, start + self.chunk_size)
        chunk = min(self.max_chunk_size(num_keys), max_tokens or self.chunk_size)
        if longest := self._graph_step_limit(start, all_logits):
            num_tokens = min(sequence_length - start, chunk, longest)
            # A padded step's last logits would be the padding's, so the last token runs alone.
            if self._padding_hides_logits(num_tokens):
                num_tokens -= 1
            return 1 if self._padding_hides_logits(num_tokens) else num_tokens
        if self.step_sizes:
            # Attention is also tuned for each past length, so the past grows by whole chunks.
            num_tokens = min(stop - start, chunk)
            if self.can_pad or num_tokens <= LONGEST_DRAFT:
                return num_tokens
            return max(size for size in self.step_sizes if size <= num_tokens)
        # The short chunk goes first, so that the prompt's end can be rewound a whole chunk.
        return (stop - start) % chunk or chunk

    def longest_draft(self, position: int) -> int:
        """Return how many draft tokens can be verified together with the token at `position`."""
        if not self.can_undo_steps:
            return 0
        longest = self._graph_step_limit(position, all_logits=True) or 1 + LONGEST_DRAFT
        end = min([self.context_length, *(at for at in self.rope_thresholds if at > position)])
        return min(end - position - 1, longest - 1, LONGEST_DRAFT)

    def padding(self, start: int, num_tokens: int) -> int:
        """Return how many dummy tokens to add to a step that begins at position `start`.

        Some execution providers tune their kernels for each new token count, so their steps are
        padded to a few fixed counts. Return 0 if padding would exceed the context length.
        """
        size = next((size for size in self.step_sizes if size >= num_tokens), num_tokens)
        return size - num_tokens if self.can_pad and start + size <= self.context_length else 0

    def prompt_padding(self, start: int, num_tokens: int) -> int:
        """Return how many dummy tokens to append to a prefill chunk that begins at `start`.

        Padding rounds `num_tokens` up to a size that suits the kernels, such as a multiple of 32.
        """
        room, is_long = self.context_length - start, num_tokens > MAX_FUSED_STEP_TOKENS
        if self.is_fused and self.can_pad and not self.step_sizes and is_long:
            # Whole matmul tiles cost little extra, and cuBLAS takes milliseconds to choose kernels
            # for each new length.
            padding = -num_tokens % (128 if num_tokens > 512 else 64 if num_tokens > 32 else 32)
            return padding if num_tokens + padding <= min(self.chunk_size, room) else 0
        if self.pads_prompt_to_even and num_tokens < min(self.longest_step, room):
            # onnxruntime's CPU kernels take tokens in pairs, and round an unpaired one differently.
            # Even chunks make the results independent of how the prompt was split.
            return num_tokens % 2
        return self.padding(start, num_tokens)

    def max_chunk_size(self, num_keys: int) -> int:
        """Return the prefill chunk size, reduced if the attention scores need too much memory.

        `num_keys` is the number of tokens that the chunk attends to, including its own.
        """
        budget = self.max_attention_scores
        if budget is None or budget >= self.chunk_size * num_keys:
            return self.chunk_size
        fitting = 1 << max((budget // num_keys).bit_length() - 1, 0)
        return min(max(fitting, _SHORTEST_AUTOMATIC_CHUNK), self.chunk_size)

    def _graph_step_limit(self, start: int, all_logits: bool) -> int | None:
        """Return the most tokens that the ONNX graph accepts in a step at position `start`.

        None means no limit. Set `all_logits` if every token's logits are needed. A graph that
        outputs only the last token's logits is then limited to one token.
        """
        if (start and not self.chunks_after_past) or (all_logits and self.last_logits_only):
            return 1
        # A chunk that is padded to the fixed length must still end inside the cache.
        limit = self.position_limit
        if self.fixed_step_size and limit and start + self.fixed_step_size > limit:
            return 1
        return self.fixed_step_size

    def _padding_hides_logits(self, num_tokens: int) -> bool:
        """Return whether padding a step of `num_tokens` tokens would lose its last token's logits.

        For example, an ONNX graph may always take 128 tokens, and output logits only for the 128th.
        Given 100 real tokens, it outputs the logits of a padding token.
        """
        return self.last_logits_only and 1 < num_tokens < (self.fixed_step_size or 0)


def step_limits(
    plan: Plan,
    provider: Provider,
    context_length: int,
    chunk_size: int | None,
    max_image_tokens: int,
    is_fused: bool = False,
) -> StepLimits:
    """Work out a model's prefill chunk size, step padding and support for batching.

    `chunk_size` is the user's `prefill_chunk` option, or None to choose a size that fits in memory.
    An image is never split across steps, so a step may have to hold `max_image_tokens` tokens. Set
    `is_fused` if decode steps run on genloop's fused GPU kernels, which can batch on any provider.
    """
    program = plan.programs.get("prefill", plan.programs["decoder"])
    max_scores = None
    if chunk_size is None:
        chunk_size = program.tokens or provider.prefill_chunk
        if program.logit_rows == "all" and not program.tokens:
            chunk_size = min(chunk_size, max(provider.max_score_bytes // (plan.vocab_size * 4), 1))
        max_scores = _max_attention_scores(plan, provider, program.score_heads, is_fused)
    chunk_size = min(chunk_size, context_length, provider.max_step_tokens or chunk_size)
    longest = max(chunk_size, max_image_tokens, LONGEST_DRAFT + 1)
    pads = _supports_padding(plan) and not plan.has_state  # Padding would enter the state.
    has_sizes = provider.capabilities.pads_steps and _supports_padding(plan)
    # In the CPU's graphs, a KV-shared layer would attend to the padding.
    has_donors = any(layer.donor is not None for layer in plan.layers)
    can_even = pads and plan.chunks_after_past and not has_donors
    gives_hidden = any(output.role == "every_hidden" for output in program.outputs)
    prefills_alone = has_sizes or gives_hidden or "prefill" in plan.programs
    windows = [min(group.window, context_length) for group in plan.groups if group.window]
    return StepLimits(
        context_length,
        chunk_size,
        longest,
        checkpoint_interval=4 * max(chunk_size, *(group.window or 0 for group in plan.groups)),
        max_logit_rows=max(_SCORING_LOGITS_BYTES // (plan.vocab_size * 4), 2),
        can_batch=is_fused or provider.can_batch(plan),
        can_batch_prompts=provider.can_batch(plan) and pads and not prefills_alone,
        is_fused=is_fused,
        low_memory_step=min(map(window_slack, windows), default=_MAX_SLACK),
        max_attention_scores=max_scores,
        step_sizes=_step_sizes(chunk_size, longest, pads) if has_sizes else (),
        can_pad=pads,
        pads_prompt_to_even=can_even and provider.needs_even_steps,
        fixed_step_size=program.tokens,
        position_limit=plan.position_limit,
        last_logits_only=program.logit_rows == "last",
        chunks_after_past=plan.chunks_after_past,
        can_undo_steps=not any(g.window and g.retention == "graph" for g in plan.groups),
        rope_thresholds=plan.rope_thresholds,
        has_recurrent_state=plan.has_state,
        prompt_tail_tokens=min(chunk_size, _PROMPT_TAIL_TOKENS) if plan.has_state else 0,
    )


def _max_attention_scores(
    plan: Plan, provider: Provider, score_heads: int, is_fused: bool
) -> int | None:
    """Return the largest `num_queries * num_keys` allowed in one step, or None for no limit.

    The limit keeps the attention scores within their memory budget. `score_heads` is the number of
    heads whose scores are in memory at once.
    """
    itemsize = STORAGE_TYPES[plan.activation_dtype].itemsize
    if provider.materializes_scores:
        heads = max(layer.heads for layer in plan.layers) or _HEADS_IF_UNKNOWN
        return provider.max_score_bytes // (heads * (4 + itemsize))
    if is_fused and score_heads:  # Softmax reads one tensor of scores and writes another.
        return _FUSED_SCORE_BYTES // (2 * score_heads * itemsize + _MASK_BYTES)
    return provider.max_score_bytes // (score_heads * itemsize) if score_heads else None


def _supports_padding(plan: Plan) -> bool:
    """Return whether dummy tokens can be appended to a step without affecting real tokens."""
    program = plan.programs["decoder"]
    gives_last_rows = any(feed.role == "num_logits_to_keep" for feed in program.feeds)
    # Padding could run past the end of the RoPE table that serves up to a RoPE threshold.
    if program.tokens or program.logit_rows == "last" or gives_last_rows or plan.rope_thresholds:
        return False
    return not any(group.exact_rows or group.retention == "graph" for group in plan.groups)


def _step_sizes(chunk_size: int, longest_step: int, can_pad: bool) -> tuple[int, ...]:
    """Return the token counts that a forward pass may have, such as (1, 4, 8, 16, ..., 256, 512).

    Some execution providers spend time tuning their kernels for every new count, so the list is
    kept short. It is sorted, and ends with `longest_step`.
    """
    doubling = (1 << power for power in range(2, _SIZE_INTERVAL.bit_length()))
    multiples = range(_SIZE_INTERVAL, longest_step, _SIZE_INTERVAL)
    sizes = {1, *doubling, *multiples, chunk_size, longest_step}
    if not can_pad:  # Allow every small count, for drafts and for a prompt's last few tokens.
        sizes |= {*range(1, LONGEST_DRAFT + 1)}
    return tuple(sorted(size for size in sizes if size <= longest_step))
