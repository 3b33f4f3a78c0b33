"""Extra shared memory keeps a launch's blocks apart, and never stops two launches overlapping."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from genloop.kernels.placement import shared_memory_padding

MULTIPROCESSORS, CAPACITY = 132, 228 << 10  # An H100's.


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1024, CAPACITY)), max_size=12))
def test_launches_that_could_overlap_still_can(launches):
    blocks, before = [n for n, _ in launches], [nbytes for _, nbytes in launches]
    extras = shared_memory_padding(blocks, before, MULTIPROCESSORS, CAPACITY)
    after = [nbytes + extra for nbytes, extra in zip(before, extras, strict=True)]
    for old, new in zip(pairwise(before), pairwise(after), strict=True):
        assert (sum(old) <= CAPACITY) == (sum(new) <= CAPACITY)
    for count, extra, nbytes in zip(blocks, extras, after, strict=True):
        assert extra == 0 or (count <= MULTIPROCESSORS and CAPACITY / 2 < nbytes < CAPACITY)


def test_a_wide_launch_after_a_narrower_one_is_spread():
    blocks = [16, 88, 96, 121, 88, 128, 128]  # A layer of 26B-A4B, from attention's merge on.
    extras = shared_memory_padding(blocks, [85 << 10] * len(blocks), MULTIPROCESSORS, CAPACITY)
    assert [index for index, extra in enumerate(extras) if extra] == [3, 5]
