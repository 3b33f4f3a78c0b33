"""Each process's GPU memory, from the performance counters that Windows' Task Manager shows."""

import ctypes
import re
from collections import Counter
from collections.abc import Iterator
from ctypes import byref, c_int64, c_uint32, c_void_p, c_wchar_p

LIBRARY = "pdh.dll"

_PATHS = (r"\GPU Process Memory(*)\Dedicated Usage", r"\GPU Process Memory(*)\Shared Usage")
_AS_64_BITS = 0x400  # PDH_FMT_LARGE
_MORE_DATA = 0x800007D2  # PDH_MORE_DATA
_VALID = (0, 1)  # PDH_CSTATUS_VALID_DATA and PDH_CSTATUS_NEW_DATA


class _Item(ctypes.Structure):
    """PDH_FMT_COUNTERVALUE_ITEM_W. A name is like pid_42_luid_0x00000000_0x0001D6F4_phys_0."""

    _fields_ = (("name", c_wchar_p), ("status", c_uint32), ("value", c_int64))


class GpuProcessMemory:
    """Every failure is an `OSError`."""

    def __init__(self) -> None:
        self._pdh = ctypes.CDLL(LIBRARY)
        self._query = c_void_p()
        self._counters = [c_void_p() for _ in _PATHS]
        self._call("PdhOpenQueryW", None, None, byref(self._query))
        try:
            for path, counter in zip(_PATHS, self._counters, strict=True):
                # The counters have other names in other languages.
                self._call("PdhAddEnglishCounterW", self._query, path, None, byref(counter))
        except OSError:
            self.close()
            raise

    def by_process(self) -> Counter[int]:
        """Dedicated and shared bytes together, on all GPUs, by process id."""
        self._call("PdhCollectQueryData", self._query)
        totals = Counter[int]()
        for counter in self._counters:
            for name, value in self._values(counter):
                if match := re.match(r"pid_(\d+)_", name):
                    totals[int(match[1])] += value
        return totals

    def close(self) -> None:
        self._pdh.PdhCloseQuery(self._query)

    def _values(self, counter: c_void_p) -> Iterator[tuple[str, int]]:
        size, count = c_uint32(0), c_uint32(0)
        arguments = counter, _AS_64_BITS, byref(size), byref(count)
        self._call("PdhGetFormattedCounterArrayW", *arguments, None, expecting=_MORE_DATA)
        buffer = ctypes.create_string_buffer(size.value)  # The items, and then their names.
        self._call("PdhGetFormattedCounterArrayW", *arguments, buffer)
        for item in (_Item * count.value).from_buffer(buffer):
            if item.status in _VALID:
                yield item.name, item.value

    def _call(self, function: str, *arguments: object, expecting: int = 0) -> None:
        status = getattr(self._pdh, function)(*arguments) & 0xFFFFFFFF
        if status not in (0, expecting):
            raise OSError(f"Windows' {function} failed with status {status:#x}.")
