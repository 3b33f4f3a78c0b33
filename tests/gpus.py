"""Helpers for tests on the real WebGPU and CUDA providers."""

import pytest

from genloop.providers import discovery

only_cuda = pytest.mark.parametrize("provider", ["cuda"], indirect=True)


def skip_if_slow(provider, is_extra):
    if is_extra and not next(discovery.devices_to_try(provider, 0, None)).is_hardware:
        pytest.skip("a software adapter takes too long for every package")


def captured(model):
    return model._runtime.decoder.runner().captured
