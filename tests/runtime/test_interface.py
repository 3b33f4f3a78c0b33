"""What an editor shows of the public interface, and the public side of a stream."""

import inspect
from dataclasses import fields

import onnxruntime as ort
import pytest

import genloop
from genloop.api.keywords import LoadAndGenerationOptions
from genloop.decoder.decoder import Decoder
from genloop.sampling.options import RequestOptions
from support import fresh_model, package, random_tokens, shared_model

NAME = "gemma2-oga-gqa"
ONE_CALL = {"model": package(NAME), "provider": "cpu", "max_new_tokens": 6, "ignore_eos": True}


def test_the_typed_options_are_the_real_ones():
    names = {field.name for field in fields(RequestOptions)}
    assert set(genloop.GenerationOptions.__annotations__) == names
    assert set(LoadAndGenerationOptions.__annotations__) == {*names, *genloop.load.__kwdefaults__}


@pytest.mark.parametrize("name", sorted(set(genloop.__all__) - {"DEFAULT_MODEL"}))
def test_every_public_name_and_method_has_a_docstring(name):
    member = getattr(genloop, name)
    assert member.__doc__ and not member.__doc__.startswith(f"{name}(")  # A dataclass's default.
    for attribute, value in vars(member).items():
        if not attribute.startswith("_") and (
            inspect.isfunction(value) or isinstance(value, property)
        ):
            assert value.__doc__, attribute


def test_the_exported_types_are_those_in_use():
    model = shared_model(NAME)
    assert isinstance(model.generator().cache.stats(), genloop.CacheStats)
    with pytest.raises(genloop.TooLongError):
        model.generate([200] * (model.context_length + 1))


def test_a_stream_shows_its_prefill_and_can_be_cancelled_without_losing_chunks():
    model = fresh_model(NAME, prefill_chunk=8)
    other = model.stream([200], ignore_eos=True)
    next(other)
    stream = model.stream(random_tokens(32), ignore_eos=True)
    progress = [stream.prefill_progress for _ in zip(range(6), other, strict=False)]
    assert progress == [(8, 32), (16, 32), (24, 32), (32, 32), (32, 32), (32, 32)]
    stream.cancel()
    assert [chunk.finish_reason for chunk in stream] == [None, None, None, "cancelled"]
    assert len(stream.result.token_ids) == 3


@pytest.fixture
def closed(monkeypatch):
    """A list that gains an item each time that a decoder is closed."""
    decoders, close = [], Decoder.close
    monkeypatch.setattr(Decoder, "close", lambda self: decoders.append(close(self)))
    return decoders


def test_the_one_call_stream_is_a_stream_that_closes_its_model(closed):
    stream = genloop.stream("hi", **ONE_CALL)
    assert isinstance(stream, genloop.Stream) and stream.result is None
    text = "".join(chunk.text for chunk in stream)
    assert (text, len(stream.result.token_ids), len(closed)) == (stream.result.text, 6, 1)
    with genloop.stream("hi", **ONE_CALL) as stream:
        next(stream)
    assert (stream.result.finish_reason, len(closed)) == ("cancelled", 2)
    with pytest.raises(genloop.ArgumentError, match="empty"):
        next(genloop.stream("", **ONE_CALL))
    assert len(closed) == 3


def test_the_one_call_stream_loads_nothing_until_it_is_read():
    stream = genloop.stream("hi", model="no/such/folder")
    stream.close()
    assert list(stream) == []


def test_an_onnxruntime_without_the_private_calls_is_named(monkeypatch):
    monkeypatch.delattr(ort.OrtDevice, "_get_c_device")
    with pytest.raises(genloop.ProviderError, match="has no OrtDevice._get_c_device"):
        fresh_model(NAME).generate("hi")
