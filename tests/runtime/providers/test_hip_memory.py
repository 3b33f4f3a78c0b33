"""An AMD GPU's memory is its own, with or without hip-python."""

import ctypes
import sys
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t

import pytest

from genloop.providers import discovery, hip_memory, hip_runtime
from genloop_models.errors import ProviderError

GIB = 1 << 30
INVALID_DEVICE = 101


class Driver:
    """HIP's library, with two GPUs. Its functions are called through C, as the real ones are."""

    def __init__(self):
        self.totals, self.current = [16 * GIB, 192 * GIB], 0
        self.hipGetDevice = CFUNCTYPE(c_int, POINTER(c_int))(self._get)
        self.hipGetLastError = CFUNCTYPE(c_int)(lambda: 0)
        self.hipGetErrorName = lambda status: b"hipErrorInvalidDevice"
        self.hipSetDevice = CFUNCTYPE(c_int, c_int)(self._set)
        self.hipMemGetInfo = CFUNCTYPE(c_int, POINTER(c_size_t), POINTER(c_size_t))(self._measure)

    def _get(self, device):
        device[0] = self.current
        return 0

    def _set(self, device):
        if device >= len(self.totals):
            return INVALID_DEVICE
        self.current = device
        return 0

    def _measure(self, free, total):
        free[0], total[0] = self.totals[self.current] - GIB, self.totals[self.current]
        return 0


@pytest.fixture
def driver(monkeypatch):
    driver, load = Driver(), ctypes.CDLL

    def find(name):
        if "amdhip64" in name and not driver.totals:
            raise OSError(name)
        return driver if "amdhip64" in name else load(name)

    monkeypatch.setitem(sys.modules, "hip", None)
    monkeypatch.setattr(ctypes, "CDLL", find)
    return driver


def test_reading_a_device_leaves_the_current_one_alone(driver):
    assert (hip_memory.memory_info(1), driver.current) == ((191 * GIB, 192 * GIB), 0)
    with pytest.raises(ProviderError, match="hipSetDevice failed with hipErrorInvalidDevice"):
        hip_memory.memory_info(2)


def test_the_hosts_memory_is_never_taken_for_the_gpus(hip_library, driver, monkeypatch):
    def sizes():
        device = next(discovery.devices_to_try("hip", 0, hip_library))
        return device.total_bytes, device.room_for_weights()

    monkeypatch.setattr(hip_runtime, "load", lambda _=None: None)
    assert sizes() == (16 * GIB, 15 * GIB)
    driver.totals = []  # It is not installed.
    assert sizes() == (None, None)
