"""Gathers several sequences' KV caches into shared buffers, for a batched step."""

from collections.abc import Sequence

from genloop_kv.block import Block
from genloop_kv.cache import SequenceCache


def gather_batch(caches: Sequence[SequenceCache], num_new: int = 1) -> list[SequenceCache]:
    """Move several sequences' KV caches into shared buffers, for a batched forward pass.

    Return the caches in batch order. Sequences keep their batch index from the previous pass where
    possible, to avoid copying. `num_new` is the number of tokens that the pass adds to each.
    """
    # Batching requires an ONNX graph that updates the cache in place.
    groups = range(len(caches[0].pool.groups))
    blocks = [_batch_block(caches, group, num_new) for group in groups]
    for block in blocks:
        for user in [user for user in block.users if user not in caches]:
            user.compact()
    # Slots only ever move from beyond the batch into its holes, so nothing is overwritten.
    by_slot: dict[int, SequenceCache] = {}
    for cache in caches:
        for group, location in cache.locations.items():
            if location.block is blocks[group] and location.slot < len(caches):
                by_slot[location.slot] = cache
    waiting = (cache for cache in caches if cache not in by_slot.values())
    order = [by_slot.get(slot) or next(waiting) for slot in range(len(caches))]
    try:
        for group, block in enumerate(blocks):
            # Recurrent state may alternate between two arenas. Newcomers join the batch's.
            held = (cache.locations.get(group) for cache in order)
            arena = next((at.arena for at in held if at and at.block is block), 0)
            for slot, cache in enumerate(order):
                now, start = cache.locations.get(group), cache.start_before_step(group, num_new)
                if not now or now[:4] != (block, slot, arena, start):
                    cache.move_rows(group, block, slot, start, arena=arena)
    except BaseException:
        # A sequence that was moved in only some groups could lose its slot in the others.
        for cache in caches:
            cache.clear()
        raise
    return order


def _batch_block(caches: Sequence[SequenceCache], group_index: int, num_new: int) -> Block:
    """Return the KV buffers that a batch will share, for the layers in group `group_index`.

    The batch keeps its current buffers unless they are too small or much too large.
    """
    length = max(cache.length for cache in caches) + num_new
    # The sequences may come from two earlier batches. Every group takes its block from the same
    # sequence, so that a sequence has the same slot in all of them.
    member = next((cache for cache in caches if cache.is_batched), None)
    block = member.locations[group_index].block if member else None
    if block and SequenceCache.is_right_size(block, len(caches), length, num_new):
        return block
    # Two sizes per doubling, so that not every join copies the whole batch.
    step = 1 << max((len(caches) - 1).bit_length() - 2, 0)
    slots = -(-len(caches) // step) * step
    capacity = caches[0].pool.groups[group_index].rows_to_allocate(length, num_new)
    return caches[0].acquire_block(group_index, slots, capacity)
