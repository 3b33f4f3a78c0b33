"""The HIP tests' provider: the double, or the real library that GENLOOP_TEST_HIP_LIBRARY names."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import host_gpu
from genloop.providers import discovery
from hip_double import Counters, build, with_runtime
from support import fresh_model

_REAL = os.environ.get("GENLOOP_TEST_HIP_LIBRARY")


@pytest.fixture(scope="session")
def hip_library(tmp_path_factory):
    if _REAL:
        return Path(_REAL)
    built = build(tmp_path_factory.getbasetemp().parent / "hip_double")
    return Path(shutil.copy(built, tmp_path_factory.mktemp("amd") / "libhipgpu.so"))


@pytest.fixture(scope="session")
def fusing_hip_library(hip_library, tmp_path_factory):
    """Return the HIP provider's library, on a GPU for which there are fused kernels."""
    if _REAL:
        return Path(_REAL)
    if not host_gpu.COMPILER:
        pytest.skip("the host build needs g++, on Linux")
    os.environ["HIP_DOUBLE_COMPILER"] = shlex.join([sys.executable, host_gpu.building.__file__])
    return with_runtime(hip_library, tmp_path_factory.mktemp("amd"))


@pytest.fixture(autouse=True)
def providers_own_kernels(request, monkeypatch):
    """Turn fused kernels off on the real HIP provider, unless the test asks for them."""
    if _REAL and "fusing_hip_library" not in request.fixturenames:
        monkeypatch.setattr(discovery, "supports_fused_kernels", lambda architecture: False)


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
    """Yield the HIP double's counters, or None on the real provider."""
    if _REAL:
        yield None
        return
    (counters := Counters(hip_library)).reset()
    yield counters
    assert counters.read().fatals == 0


@pytest.fixture
def counters(counters_if_double):
    return counters_if_double or pytest.skip("only the double can do this")


@pytest.fixture
def fusing_counters(fusing_hip_library):
    if _REAL:
        pytest.skip("only the double can do this")
    (counters := Counters(fusing_hip_library)).reset()
    yield counters
    assert counters.read().fatals == 0
