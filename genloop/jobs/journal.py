"""A job's output file, which is also its record of progress: one line per input, in order."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from filelock import FileLock, Timeout

from genloop import ArgumentError, BusyError
from genloop.jobs.lines import Item, Record

_OPENING = b'{"line": '
# JSON allows these raw, but a terminal obeys some and other readers split lines at others.
_ESCAPED = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Journal:
    def __init__(self, path: Path, source: Path, items: Sequence[Item]) -> None:
        self._path, self._source, self._items = path, source, items
        self._lock_path = path.with_name(f".{path.name}.lock")
        self._lock = FileLock(self._lock_path, timeout=0)
        self.done = self.failed = 0

    def __enter__(self) -> Self:
        path = self._path
        is_special = str(path) == "-" or (path.exists() and not path.is_file())
        if is_special or not path.absolute().parent.is_dir():
            raise ArgumentError(f"The output, {path}, must be a file in a folder that exists.")
        if path.exists() and self._source.exists() and path.samefile(self._source):
            raise ArgumentError(f"The output, {path}, is the input. Choose another.")
        try:
            self._lock.acquire()
        except Timeout:
            raise BusyError(f"Another job is writing {self._path}.") from None
        try:
            whole = self._resume() if self._path.exists() else 0
            self._file = self._path.open("ab")
            self._file.truncate(whole)
        except BaseException:
            self._unlock()
            raise
        return self

    def append(self, record: Record) -> None:
        text = _ESCAPED.sub(lambda m: f"\\u{ord(m[0]):04x}", json.dumps(record, ensure_ascii=False))
        self._file.write(f"{text}\n".encode())
        self._file.flush()
        self._count(record)

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        with self._file:
            os.fsync(self._file.fileno())
        self._unlock()

    def _unlock(self) -> None:
        self._lock.release()
        with suppress(OSError):
            self._lock_path.unlink()

    def _count(self, record: Record) -> None:
        self.done += 1
        self.failed += "error" in record

    def _resume(self) -> int:
        """The size of the finished lines. Only a line of ours that a kill cut short is dropped."""
        whole = 0
        with self._path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n") and line[: len(_OPENING)] == _OPENING[: len(line)]:
                    break
                try:
                    record, item = json.loads(line), self._items[self.done]
                    matches = (record["line"], record["input"]) == (item.line, item.digest)
                except (ValueError, LookupError, TypeError):
                    matches = False
                if not matches:
                    raise ArgumentError(
                        f"Line {self.done + 1} of {self._path} is no answer to {self._source} as "
                        "it now is, with this model and these flags, so the job cannot resume. "
                        "Choose another output, or delete it."
                    )
                whole += len(line)
                self._count(record)
        return whole
