"""Calling HIP through each version of hip-python, and through ctypes."""

import ctypes
import enum
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import lossless
from genloop.kernels import hip_library
from genloop.kernels.hip_library import HipDevice
from genloop.providers import hip_runtime
from genloop_models.errors import ProviderError
from support import fresh_model

GIB = 1 << 30


class Error(enum.IntEnum):
    hipSuccess = 0
    hipErrorInvalidPitchValue = 12
    hipErrorInsufficientDriver = 35
    hipErrorNoDevice = 100
    hipErrorInvalidDevice = 101


class Kind(enum.IntEnum):
    hipMemcpyDeviceToDevice = 3
    hipMemcpyDefault = 4


class FakeHip:
    """What hip-python's versions share. Outputs are garbage on error, as they are there."""

    hipError_t = Error
    hipMemcpyKind = Kind
    hipDeviceProp_t = SimpleNamespace

    def __init__(self):
        self.devices = [
            ("Radeon 8060S", "gfx1151", 1, 96 * GIB),
            ("Instinct MI300X", "gfx942:sramecc+:xnack-", 0, 192 * GIB),
        ]
        self.pending = []

    def hipGetDeviceCount(self):
        return Error.hipSuccess if self.devices else Error.hipErrorNoDevice, len(self.devices)

    def hipGetLastError(self):
        self.was_cleared = True
        return (Error.hipSuccess,)

    def hipMemcpy2D(self, dst, dpitch, src, spitch, width, height, kind):
        assert kind is Kind.hipMemcpyDefault
        if not 0 < width <= min(dpitch, spitch):
            return (Error.hipErrorInvalidPitchValue,)
        self.pending += [(dst + i * dpitch, src + i * spitch, width) for i in range(height)]
        return (Error.hipSuccess,)

    def hipDeviceSynchronize(self):
        while self.pending:
            ctypes.memmove(*self.pending.pop())
        return (Error.hipSuccess,)

    def fill(self, properties, device, text):
        if device >= len(self.devices):
            return Error.hipErrorInvalidDevice
        name, architecture, properties.integrated, properties.totalGlobalMem = self.devices[device]
        properties.name, properties.gcnArchName = text(name), text(architecture)
        properties.multiProcessorCount, properties.sharedMemPerBlock = 20, 1 << 16
        return Error.hipSuccess


class Hip7(FakeHip):
    def hipGetDeviceProperties(self, properties, device):
        return (self.fill(properties, device, str.encode),)


class Hip10(FakeHip):
    def hipGetDeviceProperties(self, device):
        properties = SimpleNamespace()
        return self.fill(properties, device, str), properties


@pytest.fixture
def no_rocm(monkeypatch):
    def refuse(name):
        raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", refuse)


@pytest.fixture(params=[Hip7, Hip10])
def hip(request, monkeypatch, no_rocm):
    bindings = request.param()
    monkeypatch.setitem(sys.modules, "hip", SimpleNamespace(hip=bindings))
    return bindings


def unloadable(*arguments):
    raise RuntimeError("failed to dlopen 'libamdhip64.so'")


@pytest.mark.parametrize("installed", [None, "broken", "for another ROCm"])
def test_without_a_hip_python_that_works(monkeypatch, tmp_path, no_rocm, installed):
    bindings = SimpleNamespace(hip=SimpleNamespace(hipGetDeviceCount=unloadable))
    monkeypatch.setitem(sys.modules, "hip", installed and bindings)
    if installed == "broken":
        (tmp_path / "hip.py").write_text("import absent_bindings")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "hip")
    assert hip_runtime.load() is None
    assert "amdhip64 was not found" in hip_runtime.describe_gpus()


def test_the_providers_own_copy_comes_before_hip_python(
    fusing_hip_library, fusing_counters, monkeypatch
):
    monkeypatch.setitem(sys.modules, "hip", SimpleNamespace(hip=Hip10()))
    (device,) = hip_runtime.load(fusing_hip_library.parent).devices
    assert device == HipDevice("A double of a Radeon", "gfx1151", False, 16 * GIB, 1, 1 << 16)


@pytest.mark.parametrize(
    ("name", "expected"), [("amdhip64", "amdhip64_7.dll"), ("hiprtc", "hiprtc0715.dll")]
)
@pytest.mark.parametrize("place", ["beside the provider", "on the path"])
def test_windows_libraries_have_versions_in_their_names(
    monkeypatch, tmp_path, name, expected, place
):
    for file in "amdhip64_6 amdhip64_7 hiprtc0701 hiprtc0715 hiprtc-builtins0715".split():
        (tmp_path / f"{file}.dll").touch()
    monkeypatch.setenv("PATH", str(tmp_path) if place == "on the path" else "")
    monkeypatch.setattr(ctypes, "CDLL", lambda path: Path(path).stat())
    monkeypatch.setattr(hip_library, "sys", SimpleNamespace(platform="win32"))
    found = hip_library._open(name, None if place == "on the path" else tmp_path)
    assert Path(found.path) == tmp_path / expected


def test_hip_python_itself_launches_the_kernels(fusing_hip_library, fusing_counters, tmp_path):
    """It finds the double's runtime on the search path, as it would ROCm's."""
    pytest.importorskip("hip")
    (provider := tmp_path / "libhipgpu.so").symlink_to(fusing_hip_library)
    source = lossless.write_checkpoint("mistral", tmp_path / "model", 4, num_hidden_layers=1)
    with fresh_model(source, precision="fp32") as model:
        expected = model.generate(list(range(20)), max_new_tokens=8, temperature=0).token_ids
    script = f"""
from genloop import Model
from genloop.runtime.runtime import LoadOptions, Runtime
given = dict(ep_library={str(provider)!r}, precision="fp16", fused_decode=True, is_on_trial=True)
runtime = Runtime({str(source)!r}, LoadOptions("hip", **given))
answer = Model(runtime).generate(list(range(20)), max_new_tokens=8, temperature=0)
print(type(runtime.decoder.fused.model.gpu._hip).__name__, answer.token_ids)
"""
    variables = os.environ | {"LD_LIBRARY_PATH": str(fusing_hip_library.parent)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert printed == f"_HipPython {expected}\n"


def test_without_a_device(hip):
    hip.devices.clear()
    assert hip_runtime.load() is None
    assert "finds no AMD GPU" in hip_runtime.describe_gpus()


def test_with_a_driver_error(hip):
    hip.fill = lambda *_: Error.hipErrorInsufficientDriver
    assert hip_runtime.load() is None
    assert "hipErrorInsufficientDriver (35)" in hip_runtime.describe_gpus()
    assert hip.was_cleared  # The provider checks HIP's last error after each of its launches.


def test_status_names_a_function_that_an_old_rocm_lacks(hip):
    hip.hipGetDeviceProperties = unloadable
    assert "cannot load hipGetDeviceProperties" in hip_runtime.describe_gpus()


def test_devices_are_described(hip):
    runtime = hip_runtime.load()
    assert runtime.devices[1:] == [
        HipDevice("Instinct MI300X", "gfx942", False, 192 * GIB, 20, 1 << 16)
    ]
    assert hip_runtime.describe_gpus() == (
        "HIP finds Radeon 8060S (gfx1151, integrated, 96.00 GiB); "
        "Instinct MI300X (gfx942, discrete, 192.00 GiB)"
    )


def test_an_absent_device_is_an_error(hip):
    with pytest.raises(ProviderError, match="hipErrorInvalidDevice"):
        hip_runtime.load().library.describe(2)


def test_copy_2d_has_finished_when_it_returns(hip):
    source = np.arange(15, dtype=np.uint8).reshape(3, 5)
    target = np.zeros((3, 8), np.uint8)
    hip_runtime.load().copy_2d(target.ctypes.data, 8, source.ctypes.data + 1, 5, 4, 3)
    assert (target[:, :4] == source[:, 1:]).all()
    assert not target[:, 4:].any()


def test_copy_2d_raises_on_a_hip_error_but_not_when_empty(hip):
    runtime = hip_runtime.load()
    runtime.copy_2d(0, 0, 0, 0, 0, 3)
    with pytest.raises(ProviderError, match="hipMemcpy2D failed with hipErrorInvalidPitchValue"):
        runtime.copy_2d(64, 4, 128, 4, 5, 3)
