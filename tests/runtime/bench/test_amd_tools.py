"""GPU memory and profiler marks, against stand-ins for AMD's and Windows' libraries and files."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import genloop
from genloop.bench import gpu_memory
from genloop.providers import hip_memory
from support import package

MIB = 1 << 20

ROCTX = r"""
#include <stdio.h>
#include <stdlib.h>
static int note(const char* line) {
  FILE* log = fopen(getenv("MARKS"), "a");
  fprintf(log, "%s\n", line);
  return fclose(log);
}
int roctxRangePushA(const char* message) { return note(message); }
int roctxRangePop(void) { return note("end"); }
"""

# The declarations follow pdh.h. One item is not valid, and one is another process's.
PDH = r"""
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>
#include <wchar.h>
typedef struct { uint32_t CStatus; union { int32_t longValue; int64_t largeValue; }; } Value;
typedef struct { wchar_t* szName; Value FmtValue; } Item;
static int query, collected, counters[2] = {300, 20};
int32_t PdhOpenQueryW(const wchar_t* source, uintptr_t data, void** handle) {
  *handle = &query;
  return 0;
}
int32_t PdhAddEnglishCounterW(void* handle, const wchar_t* path, uintptr_t data, void** counter) {
  if (handle != &query || getenv("NO_COUNTERS")) return 0xC0000BB8;
  if (!wcscmp(path, L"\\GPU Process Memory(*)\\Dedicated Usage")) *counter = counters;
  else if (!wcscmp(path, L"\\GPU Process Memory(*)\\Shared Usage")) *counter = counters + 1;
  else return 0xC0000BB9;
  return 0;
}
int32_t PdhCollectQueryData(void* handle) { return collected = handle == &query, 0; }
int32_t PdhCloseQuery(void* handle) { return 0; }
int32_t PdhGetFormattedCounterArrayW(int* counter, uint32_t format, uint32_t* size,
                                     uint32_t* count, Item* items) {
  const uint32_t needed = 4 * (sizeof(Item) + 64 * sizeof(wchar_t));
  if (!collected || format != 0x400) return 0xC0000BBD;
  if (*size < needed) return *size = needed, *count = 4, 0x800007D2;
  for (int i = 0; i < 4; ++i) {
    items[i].szName = (wchar_t*)(items + 4) + 64 * i;
    swprintf(items[i].szName, 64, L"pid_%d_luid_0x0_0x%d_phys_0", i == 2 ? getppid() : getpid(), i);
    items[i].FmtValue.CStatus = i == 3 ? 0xC0000BBA : 0;
    items[i].FmtValue.largeValue = (int64_t)*counter << 24;
  }
  return 0;
}
"""


def compiled(source, library):
    compiler = shutil.which("cc")
    if not compiler or sys.platform != "linux":
        pytest.skip("the stand-in needs Linux and a C compiler")
    library.parent.mkdir(exist_ok=True)
    command = [compiler, "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return library


@pytest.fixture
def drm(tmp_path, monkeypatch):
    """A Linux with no GPU, and a function that sets what one of its GPUs has in use."""
    monkeypatch.setattr(gpu_memory, "DRM_DEVICES", tmp_path / "drm")
    monkeypatch.setattr(gpu_memory, "_IS_WINDOWS", False)

    def use(node, vram, gtt):
        device = tmp_path / "drm" / node / "device"
        device.mkdir(parents=True, exist_ok=True)
        (device / "mem_info_vram_used").write_text(f"{vram * MIB}\n")
        (device / "mem_info_gtt_used").write_text(f"{gtt * MIB}\n")

    return use


def test_linux_gives_the_peak_of_the_gpu_that_rises(drm):
    drm("renderD128", 500, 10)
    drm("renderD129", 100, 10)
    with gpu_memory.open_meter("hip", 0, {"HIP_VISIBLE_DEVICES": "1"}) as meter:
        for other, vram, gtt in ((501, 120, 1010), (502, 130, 4010), (500, 100, 10)):
            drm("renderD128", other, 10)
            drm("renderD129", vram, gtt)
            meter.read(os.getpid())
    assert meter.peak_bytes == 4030 * MIB
    with gpu_memory.open_meter("cpu", 0, {}) as meter:
        assert meter is None


def test_hip_serves_where_linux_lists_no_gpu(drm, monkeypatch):
    free = [900, 900, 700, 400, genloop.ProviderError("The device is lost."), 900]

    def of_device(device_id, provider_folder=None):
        if isinstance(answer := free.pop(0), Exception):
            raise answer
        return hip_memory.MemoryInfo(answer, 1000)

    monkeypatch.setattr(hip_memory, "memory_info", of_device)
    with gpu_memory.open_meter("hip", 0, {}) as meter:
        while free:
            meter.read(os.getpid())
    assert meter.peak_bytes == 500
    with gpu_memory.open_meter("hip", 0, {"HIP_VISIBLE_DEVICES": "1"}) as meter:
        assert meter is None  # It would be reading another GPU.


def test_windows_gives_the_processs_own_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_memory, "PDH_LIBRARY", str(compiled(PDH, tmp_path / "pdh.so")))
    monkeypatch.setattr(gpu_memory, "_IS_WINDOWS", True)
    with gpu_memory.open_meter("hip", 0, {}) as meter:
        meter.read(os.getpid())
    assert meter.peak_bytes == 2 * (300 + 20) << 24  # On two GPUs, and more than 32 bits hold.
    monkeypatch.setenv("NO_COUNTERS", "1")
    with (
        pytest.warns(genloop.GenloopWarning, match="GPU memory is not measured.*0xc0000bb8"),
        gpu_memory.open_meter("hip", 0, {}) as meter,
    ):
        assert meter is None


@pytest.mark.parametrize("name", ["librocprofiler-sdk-roctx.so.1", "libroctx64.so.4"])
def test_either_roctx_is_found_under_rocms_folder(tmp_path, name):
    compiled(ROCTX, tmp_path / "lib" / name)
    script = "from genloop.bench import roctx; print(roctx.library_name())"
    variables = os.environ | {"ROCM_PATH": str(tmp_path)}
    found = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert found.strip() == name


def test_bench_marks_its_phases_and_reports_the_gpus_peak(
    cli, tmp_path, monkeypatch, hip_flags, drm, in_workers
):
    compiled(ROCTX, tmp_path / "lib" / "librocprofiler-sdk-roctx.so.1")
    drm("renderD128", 100, 0)
    in_workers(
        "import os, sys\n"
        "if ':measure' in open(sys.orig_argv[-1]).read():\n"
        f"    open('drm/renderD128/device/mem_info_gtt_used', 'r+').write('{512 * MIB}')\n"
    )
    monkeypatch.chdir(tmp_path)
    arm = "--arm", f"a:ROCM_PATH={tmp_path},MARKS=marks"
    status, _, notes = cli("bench", package("moe-gqa"), *hip_flags, *arm, "-g", 2, "-r", 1, "-w", 1)
    assert status == 0, notes
    phases = ["prefill", "end", "decode", "end", "end"]
    marks = (tmp_path / "marks").read_text().splitlines()
    assert marks == ["warm-up", *phases, "timed run", *phases]
    (record,) = json.loads((tmp_path / "genai_e2e.json").read_text("utf-8"))
    assert record["metrics"]["peak_gpu_memory_gb"] == 0.5
    assert "amdgpu" in record["metadata"]["gpu_memory_source"]
