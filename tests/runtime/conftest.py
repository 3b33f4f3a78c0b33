"""The HIP tests' provider: the double, or the real library that GENLOOP_TEST_HIP_LIBRARY names."""

import os
import shutil
from pathlib import Path

import pytest

from hip_double import Counters, build
from support import fresh_model

_REAL = os.environ.get("GENLOOP_TEST_HIP_LIBRARY")


@pytest.fixture(scope="session")
def hip_library(tmp_path_factory):
    if _REAL:
        return Path(_REAL)
    built = build(tmp_path_factory.getbasetemp().parent / "hip_double")
    return Path(shutil.copy(built, tmp_path_factory.mktemp("amd") / "libhipgpu.so"))


@pytest.fixture
def hip_flags(hip_library):
    return "--provider", "hip", "--ep-library", hip_library


@pytest.fixture
def on_hip(hip_library):
    return lambda name, **options: fresh_model(
        name, provider="hip", ep_library=hip_library, **options
    )


@pytest.fixture
def counters_if_double(hip_library):
    """None on the real provider."""
    if _REAL:
        yield None
        return
    (counters := Counters(hip_library)).reset()
    yield counters
    assert counters.read().fatals == 0


@pytest.fixture
def counters(counters_if_double):
    return counters_if_double or pytest.skip("only the double can do this")
