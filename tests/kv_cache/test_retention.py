from hypothesis import given
from hypothesis import strategies as st

from genloop_kv import FullRetention, GraphWindowRetention, WindowRetention


@given(st.integers(1, 1 << 20))
def test_full_capacity_covers_the_length_with_little_to_spare(length):
    assert length <= FullRetention().capacity(length) < max(length + 256, length * 1.125 + 1)


def test_full_capacity_takes_few_values_and_respects_the_limit():
    assert len({FullRetention().capacity(length) for length in range(1, 1 << 18, 7)}) == 8 + 8 * 7
    assert FullRetention(max_rows=300).capacity(290) == 300
    assert FullRetention(max_rows=300, is_fixed_size=True).capacity(1) == 300


@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 5), st.data())
def test_a_window_always_holds_what_the_step_attends_to(size, slack, margin, data):
    window, start, length = (
        WindowRetention(size, slack, margin, growth_rows=4, row_multiple=2),
        0,
        0,
    )
    for new in data.draw(st.lists(st.integers(1, 2 * slack), max_size=40)):
        start = window.start_before_step(start, length, new)
        assert 0 <= start <= max(length - size + 1 - margin, 0)
        capacity = window.capacity(length + new, num_new=new)
        assert length + new - start <= capacity < length + new + 4
        assert capacity <= size + margin + max(slack, new)
        assert window.can_resume(start, max(length - margin, 0))
        length += new


def test_a_graph_window_follows_the_operators_formula():
    window = GraphWindowRetention(size=4, num_rows=6)
    held = [length - window.start_after_step(0, length) for length in range(1, 14)]
    assert held == [1, 2, 3, 4, 5, 6, 4, 5, 6, 4, 5, 6, 4]
    assert [n for n in range(14) if window.can_resume(3, n)] == [7, 8, 9]
