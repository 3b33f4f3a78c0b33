"""Fixtures for tests on the real WebGPU and CUDA providers."""

import os

import numpy as np
import onnxruntime as ort
import pytest

import genloop
from genloop.providers import discovery


@pytest.fixture(params=["webgpu", "cuda"])
def provider(request):
    try:
        discovery.check_device(next(discovery.devices_to_try(request.param, 0, None)))
    except genloop.ProviderError as reason:
        if request.param in os.environ.get("GENLOOP_TEST_PROVIDERS", "").split():
            raise
        pytest.skip(str(reason))
    return request.param


@pytest.fixture
def dirty_memory(monkeypatch):
    """Fill every new device buffer with NaN, as recycled memory may be."""
    allocate = ort.OrtValue.ortvalue_from_shape_and_type

    def dirtied(shape, dtype, *where):
        value, bits = allocate(shape, dtype, *where), np.empty(shape, dtype)
        bits.view(np.uint8)[:] = 0xFF
        value.update_inplace(bits)
        return value

    monkeypatch.setattr(ort.OrtValue, "ortvalue_from_shape_and_type", dirtied)
