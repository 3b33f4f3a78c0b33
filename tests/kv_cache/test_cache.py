"""The manager against a stand-in graph that writes token values and checks what it can see."""

import math
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genloop_kv import (
    BlockPool,
    CacheTooLargeError,
    FullRetention,
    GroupSpec,
    HostMemory,
    SequenceCache,
    StateRetention,
    TensorSpec,
    WindowRetention,
    gather_batch,
)

WINDOW, SLACK, CHUNK = 5, 3, 9
HEADS = np.arange(3)[:, None, None] * 1000  # Added to tokens, to tell heads apart.
ACTIONS = "feed batch batch prompts narrow rewind mark park fork reload draft fail".split()


class StrictMemory(HostMemory):
    def allocate(self, num_rows, width, dtype, zeroed=False):
        buffer = super().allocate(num_rows, width, dtype)
        buffer.handle.view(np.uint8)[:] = 0 if zeroed else 0xFF  # NaN, as a device may hand out.
        return buffer

    def copy(self, source, destination, rows_per_run, num_runs):
        def cells(rows):
            return {
                rows.first + r * rows.pitch + i
                for r in range(num_runs)
                for i in range(rows_per_run)
            }

        assert source.buffer is not destination.buffer or cells(source).isdisjoint(
            cells(destination)
        )
        super().copy(source, destination, rows_per_run, num_runs)


def make_pool(swap=False, exact_rows=False, memory=None, state=False):
    joined = tuple(TensorSpec(f"a{index}", 2, 32, "float32") for index in range(3))
    windowed = *joined, TensorSpec("odd", 2, 3, "float32")
    window = WindowRetention(WINDOW, SLACK, margin=1, growth_rows=2)
    groups = [
        GroupSpec(windowed, window, swap, exact_rows, lookahead_rows=1, packs_tensors=True),
        GroupSpec(
            (TensorSpec("b", 3, 2, "bfloat16"),),
            FullRetention(growth_rows=4),
            swap,
            exact_rows,
            True,
            lookahead_rows=0,
        ),
    ]
    for name, swaps in (("c", swap), ("d", True)) if state else ():
        groups.append(GroupSpec((TensorSpec(name, 1, 2, "int32"),), StateRetention(), swaps))
    return BlockPool(groups, memory or StrictMemory(), max_spare_bytes=20_000)


def summary(history):
    """Return the stand-in's recurrent state: a hash of every token and of their order."""
    return reduce(lambda state, token: (state * 31 + token + 1) % 99991, history, 0)


def bound(block, arena, index, batch, rows):
    """Return the tensor that a graph would see at the block's address for it."""
    tensor, part = block.spec.tensors[index], next(p for p in block.buffers if index in p)
    buffer, shape = block.buffers[part][arena], (batch, tensor.heads, rows, tensor.head_size)
    first = (block.addresses[arena][index] - buffer.address) // buffer.row_bytes
    return buffer.handle[first:].ravel()[: math.prod(shape)].reshape(shape)


def forward(caches, histories, new_tokens):
    """Act as a graph: check that each past holds its history's rows, and write the new tokens."""
    new = len(new_tokens[0])
    assert [cache.length for cache in caches] == [len(history) for history in histories]
    columns = [np.array(h + t)[:, None] for h, t in zip(histories, new_tokens, strict=True)]
    for group, view in enumerate(caches[0].views(new)):
        view.block.keep_as_spare = len(histories[0]) % 2 == 0
        for index, tensor in enumerate(view.block.spec.tensors):
            past = present = bound(view.block, view.past_arena, index, len(caches), view.past_rows)
            assert np.isfinite(past).all()
            if (view.present_arena, view.present_rows) != (view.past_arena, view.past_rows):
                present = bound(
                    view.block, view.present_arena, index, len(caches), view.present_rows
                )
                assert np.isfinite(present).all()
            for slot, (cache, history) in enumerate(zip(caches, histories, strict=True)):
                if view.block.spec.is_recurrent:
                    assert (past[slot] == summary(history)).all()
                    present[slot] = summary(history + new_tokens[slot])
                    continue
                rows = cache.num_rows(group)
                assert rows >= (min(WINDOW - 1, len(history)) if group == 0 else len(history))
                expected = columns[slot][-rows - new :] + HEADS[: tensor.heads] + index * 5000
                assert (past[slot, :, :rows] == expected[:, :rows]).all()
                present[slot, :, : rows + new] = expected
    for cache, history, tokens in zip(caches, histories, new_tokens, strict=True):
        cache.advance(new)
        history.extend(tokens)


def feed(cache, history, tokens, undoable=False):
    for first in range(0, len(tokens), CHUNK):
        chunk = tokens[first : first + CHUNK]
        cache.reserve(len(chunk), len(tokens[first + CHUNK :]), undoable)
        forward([cache], [history], [chunk])


@pytest.mark.parametrize(("swap", "exact_rows"), [(False, False), (True, False), (True, True)])
@settings(max_examples=60)
@given(st.integers(0, 1 << 30), st.booleans())
def test_any_sequence_of_operations_keeps_the_right_rows(swap, exact_rows, seed, state):
    rng, pool = np.random.default_rng(seed), make_pool(swap, exact_rows, state=state)
    caches, histories = [SequenceCache(pool) for _ in range(5)], [[] for _ in range(5)]
    for _ in range(80):
        index, other = rng.permutation(5)[:2]
        cache, history = caches[index], histories[index]
        action = ACTIONS[rng.integers(len(ACTIONS))]
        if action == "draft":
            length = len(history)
            feed(cache, history, [7, 8, 9], undoable=True)
            moved = cache.stats().moved_bytes
            if rng.integers(2):
                assert cache.rewind(length) == length
                assert exact_rows or cache.stats().moved_bytes == moved
                del history[length:]
        elif action == "fail":
            feed(cache, history, [7])
            cache.recover_from_failed_step()
            assert cache.length == max((c.length for c in cache.checkpoints), default=0)
            del history[cache.length :]
        elif action == "rewind":
            wanted = int(rng.integers(len(history) + 1))
            promised = cache.resume_point(wanted)
            assert cache.rewind(wanted) == promised <= wanted
            del history[promised:]
        elif action == "mark" and history:
            cache.checkpoint(byte_limit=16_000)
            assert cache.stats().checkpoint_bytes <= 16_000
        elif action == "narrow":
            cache.shrink_windows(byte_limit=int(rng.choice([0, 16_000])))
        elif action == "prompts" and not swap:
            chosen = [caches[index], caches[other]]
            for emptied in chosen:
                emptied.clear()
                histories[caches.index(emptied)].clear()
            order = gather_batch(chosen, CHUNK)
            tokens = rng.integers(1000, size=(2, CHUNK)).tolist()
            forward(order, [histories[caches.index(c)] for c in order], tokens)
        elif action == "park":
            cache.compact()
        elif action == "fork":
            cache.clear()
            cache.copy_from(caches[other], int(rng.integers(len(histories[other]) + 1)))
            history[:] = histories[other][: cache.length]
        elif action == "reload" and history:
            saved = {name: (start, rows) for name, start, rows in cache.export()}
            assert cache.load(len(history), saved)
        elif action == "batch" and not swap:
            chosen = [caches[i] for i in rng.choice(5, rng.integers(2, 6), replace=False)]
            order = gather_batch(chosen)
            tokens = rng.integers(1000, size=(len(order), 1)).tolist()
            forward(order, [histories[caches.index(c)] for c in order], tokens)
        else:
            feed(cache, history, rng.integers(1000, size=rng.integers(1, 22)).tolist())
        assert pool.spare_bytes <= pool.max_spare_bytes
    for cache, history in zip(caches, histories, strict=True):
        feed(cache, history, [1])


def test_a_checkpoint_spares_recomputing_from_the_start():
    cache, history = SequenceCache(make_pool()), []
    feed(cache, history, list(range(30)))
    assert cache.resume_point(20) == 0
    cache.checkpoint(byte_limit=1 << 20)
    feed(cache, history, list(range(30)))
    assert [cache.resume_point(n) for n in (20, 29, 45, 59)] == [0, 29, 30, 59]


def test_checkpoints_that_serve_likely_lengths_outlast_the_others():
    cache, history = SequenceCache(make_pool(state=True)), []
    for length in range(1, 60):
        feed(cache, history, [length])
        cache.checkpoint(byte_limit=26_000, likely_lengths=[3, 20])
    assert [cache.resume_point(length) for length in (3, 20, 21)] == [3, 20, 20]
    assert cache.last_checkpoint_length(59) == 59
    assert cache.prune_checkpoints([21])
    assert [checkpoint.length for checkpoint in cache.checkpoints] == [20]


def test_a_request_beyond_free_memory_is_refused_with_its_size():
    cache = SequenceCache(make_pool(memory=HostMemory(lambda: 100)))
    with pytest.raises(CacheTooLargeError) as raised:
        cache.reserve(1)
    assert (raised.value.needed_bytes, raised.value.free_bytes) == (
        2 * cache.pool.groups[0].row_bytes,
        100,
    )


def test_an_interrupted_move_leaves_an_empty_cache():
    class Interrupted(HostMemory):
        def copy(self, *arguments):
            raise KeyboardInterrupt

    cache = SequenceCache(make_pool(memory=Interrupted()))
    with pytest.raises(KeyboardInterrupt):
        feed(cache, [], list(range(20)))
    assert cache.length == cache.stats().nbytes == 0
