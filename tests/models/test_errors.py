"""Errors are shown under their public names, and can be sent between processes."""

import pickle
import traceback

import pytest

import genloop
import genloop_kv
from genloop_models import errors

KINDS = [kind for kind in vars(errors).values() if isinstance(kind, type)]


@pytest.mark.parametrize("kind", KINDS)
def test_an_error_is_shown_and_pickled_under_its_public_name(kind):
    assert kind.__name__ in genloop.__all__
    assert traceback.format_exception_only(kind("why")) == [f"genloop.{kind.__name__}: why\n"]
    copy = pickle.loads(pickle.dumps(kind("why")))
    assert (type(copy), copy.args) == (kind, ("why",))


def test_the_cache_managers_error_keeps_its_sizes_when_pickled():
    copy = pickle.loads(pickle.dumps(genloop_kv.CacheTooLargeError(9, 4)))
    assert (copy.needed_bytes, copy.free_bytes) == (9, 4)
    assert traceback.format_exception_only(copy) == [
        "genloop_kv.CacheTooLargeError: 9 bytes are needed and 4 are free\n"
    ]
