"""From tokens to text: whole characters and stop strings."""

from hypothesis import given, settings
from hypothesis import strategies as st

from genloop.text.reader import StopStringMatcher
from support import forcing, shared_model
from templates import Family, speaking

NAME = "gemma2-oga-gqa"
POINTS = st.lists(st.integers(0, 999), max_size=8)


def cut(text, points):
    points = sorted(point % (len(text) + 1) for point in points)
    return [text[a:b] for a, b in zip([0, *points], [*points, len(text)], strict=True)]


@settings(max_examples=400)
@given(
    st.text("ab ", max_size=20),
    st.lists(st.text("ab ", min_size=1, max_size=4), max_size=3),
    POINTS,
)
def test_text_ends_just_before_the_first_stop_string_to_complete(text, stops, points):
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    filtered = StopStringMatcher(stops)
    emitted = "".join([*map(filtered.feed, cut(text, points)), filtered.feed("", is_final=True)])
    end, start = min(ends, default=(len(text), len(text)))
    assert (emitted, filtered.matched) == (text[:start], text[start:end] or None)


def test_the_beginning_of_a_stop_string_is_never_streamed():
    filtered = StopStringMatcher(["END NOW"])
    assert [filtered.feed(piece) for piece in ("ok ", "END", " NOW")] == ["ok ", "", ""]
    model = shared_model(NAME)
    ids = model.encode("ok END NOW more", raw=True)[1:]
    result = model.generate("x", stop="END NOW", **forcing(ids))
    assert (result.text, result.finish_reason) == ("ok ", "stop")
    generator = model.generator(stop="END NOW", **forcing(ids))
    generator.append([200])
    assert [generator.step() for _ in result.token_ids] == result.token_ids
    assert generator.finish_reason == "stop"


def test_characters_are_never_split_and_broken_ones_lose_nothing_else():
    model = shared_model(NAME)

    def streamed(ids):
        return [chunk.text for chunk in model.stream("x", **forcing(ids)) if chunk.text]

    emoji, greeting = (model.encode(text, raw=True)[1:] for text in ("😀日", " hi"))
    assert len(emoji) == 7
    assert streamed(emoji) == ["😀", "日"]
    assert (
        "".join(streamed(emoji[:2] + greeting)) == model.decode(emoji[:1] + greeting) == "\ufffd hi"
    )
    assert streamed(emoji[:2]) == ["\ufffd"]


def test_an_added_token_goes_through_the_decoder():
    model = speaking(Family("{{ messages[0].content }}", added="▁▁▁▁"))
    ids = [429, 5, 430]
    assert model.decode(ids) == model.generate("x", **forcing(ids)).text == "a    b"
