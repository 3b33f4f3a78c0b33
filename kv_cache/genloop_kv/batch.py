"""Gathers several sequences' KV caches into shared buffers, for a batched step."""

from collections.abc import Sequence

from genloop_kv.block import Block
from genloop_kv.cache import Cache


def gather_batch(caches: Sequence[Cache], new: int = 1) -> list[Cache]:
    """Move the caches into shared buffers, for a batched step of `new` tokens each.

    Return the caches in the order of their batch slots. A cache that is already in the batch keeps
    its slot, so when a sequence joins or leaves, only one sequence is copied. The ONNX graph must
    update the cache in place.
    """
    groups = range(len(caches[0].pool.groups))
    blocks = [_block_for(caches, group, new) for group in groups]
    for block in blocks:
        for user in [user for user in block.users if user not in caches]:
            user.park()
    # Slots only ever move from beyond the batch into its holes, so nothing is overwritten.
    by_slot: dict[int, Cache] = {}
    for cache in caches:
        for group, place in cache.places.items():
            if place.block is blocks[group] and place.slot < len(caches):
                by_slot[place.slot] = cache
    waiting = (cache for cache in caches if cache not in by_slot.values())
    order = [by_slot.get(slot) or next(waiting) for slot in range(len(caches))]
    try:
        for group, block in enumerate(blocks):
            # Recurrent state may alternate between two arenas. Newcomers join the batch's.
            held = (cache.places.get(group) for cache in order)
            arena = next((place.arena for place in held if place and place.block is block), 0)
            for slot, cache in enumerate(order):
                now, start = cache.places.get(group), cache.start_before_step(group, new)
                if not now or now[:4] != (block, slot, arena, start):
                    cache.move(group, block, slot, start, arena=arena)
    except BaseException:
        # A sequence that was moved in only some groups could lose its slot in the others.
        for cache in caches:
            cache.clear()
        raise
    return order


def _block_for(caches: Sequence[Cache], group: int, new: int) -> Block:
    """Return the block of buffers that will hold a batch's KV cache for one layer group.

    The batch's current block is reused if its size still suits a step of `new` tokens.
    """
    length = max(cache.length for cache in caches) + new
    # The sequences may come from two earlier batches. Every group takes its block from the same
    # sequence, so that a sequence has the same slot in all of them.
    member = next((cache for cache in caches if cache.is_batched), None)
    if member and Cache.fits(member.places[group].block, len(caches), length, new):
        return member.places[group].block
    # Two sizes per doubling, so that not every join copies the whole batch.
    step = 1 << max((len(caches) - 1).bit_length() - 2, 0)
    slots = -(-len(caches) // step) * step
    return caches[0].take(group, slots, caches[0].pool.groups[group].allocation(length, new))
