"""Writes a batch job's output file, with one output line for each input line.

An interrupted job reads this file to find where to resume.

Each line has the keys `version` (the file format, 2) and `model` (a hash of the model). Format
version 1 has neither key. A job that resumes a version 1 file keeps writing version 1.
"""

import errno
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from filelock import FileLock, Timeout

from genloop import ArgumentError, BusyError, GenloopError
from genloop.jobs.lines import InputLine, OutputRecord

VERSION = 2
_LINE_PREFIX = b'{"line": '
# JSON allows these characters unescaped, but some control a terminal or are read as line ends.
_ESCAPED = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class JobOutputFile:
    """A batch job's output file, locked and open for appending.

    Any existing lines are first checked against the job's input, so that an interrupted job can
    resume.
    """

    def __init__(
        self,
        path: Path,
        input_path: Path,
        input_lines: Sequence[InputLine],
        identify_model: Callable[[], str],
    ) -> None:
        self._identify_model = identify_model  # It may be slow, so it is called after other checks.
        self._stamp: OutputRecord = {}  # The version and the model's digest, for each line.
        self._path, self._input_path, self._input_lines = path, input_path, input_lines
        self._lock_path = path.parent / f".{path.name}.lock"
        self._lock = FileLock(self._lock_path, timeout=0)
        self.num_done = self.num_failed = 0

    def __enter__(self) -> Self:
        path = self._path
        is_special = str(path) == "-" or (path.exists() and not path.is_file())
        if is_special or not path.absolute().parent.is_dir():
            raise ArgumentError(f"The output, {path}, must be a file in a folder that exists.")
        if path.exists() and self._input_path.exists() and path.samefile(self._input_path):
            raise ArgumentError(f"The output, {path}, is the input. Choose another.")
        with self._explained_write_errors():
            try:
                self._lock.acquire()
            except Timeout:
                raise BusyError(f"Another job is writing {self._path}.") from None
        try:
            self._stamp = {"version": VERSION, "model": self._identify_model()}
            with self._explained_write_errors():
                valid_bytes = self._check_existing_lines() if self._path.exists() else 0
                self._file = self._path.open("ab")
                self._file.truncate(valid_bytes)
        except BaseException:
            self._unlock()
            raise
        return self

    @property
    def has_model_digest(self) -> bool:
        """Whether the file identifies the model that generated it. Format version 1 does not."""
        return bool(self._stamp)

    def append(self, record: OutputRecord) -> None:
        record = record | self._stamp
        text = _ESCAPED.sub(lambda m: f"\\u{ord(m[0]):04x}", json.dumps(record, ensure_ascii=False))
        with self._explained_write_errors():
            self._file.write(f"{text}\n".encode())
            self._file.flush()
        self._count(record)

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        try:
            with self._explained_write_errors(), self._file:
                os.fsync(self._file.fileno())
        finally:
            self._unlock()

    @contextmanager
    def _explained_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as cause:
            why = f"{cause.strerror}. Correct that"
            if cause.errno in (errno.ENOSPC, errno.EDQUOT):
                why = "the disk is full. Free some space"
            raise GenloopError(
                f"{self._path} could not be written: {why}, then run the same command to resume."
            ) from None

    def _unlock(self) -> None:
        self._lock.release()
        with suppress(OSError):
            self._lock_path.unlink()

    def _count(self, record: OutputRecord) -> None:
        self.num_done += 1
        self.num_failed += "error" in record

    def _check_existing_lines(self) -> int:
        """Check that the lines already in the output file belong to this job, or raise an error.

        Return the number of bytes to keep. That is the whole file, unless an interrupted job left
        its last line half written.
        """
        valid_bytes = 0
        with self._path.open("rb") as file:
            for line in file:
                # Drop an unfinished last line only if it starts like a line of genloop's output.
                # Otherwise this may be an unrelated file, which must not be truncated.
                if not line.endswith(b"\n") and _LINE_PREFIX.startswith(line[: len(_LINE_PREFIX)]):
                    break
                try:
                    record, item = json.loads(line), self._input_lines[self.num_done]
                    matches = (record["line"], record["input"]) == (item.number, item.digest)
                except (ValueError, LookupError, TypeError):
                    matches = False
                if not matches:
                    raise ArgumentError(
                        f"Line {self.num_done + 1} of {self._path} is no answer to "
                        f"{self._input_path} as it now is, with this model and these flags, so the "
                        "job cannot resume. Choose another output, or delete it."
                    )
                self._check_stamp(record)
                valid_bytes += len(line)
                self._count(record)
        return valid_bytes

    def _check_stamp(self, record: OutputRecord) -> None:
        if not self.num_done and "version" not in record:
            self._stamp = {}
        if record.get("version") != self._stamp.get("version"):
            raise ArgumentError(
                f"Line {self.num_done + 1} of {self._path} was written by another version of "
                "genloop, so the job cannot resume. Choose another output, or delete it."
            )
        if record.get("model") != self._stamp.get("model"):
            raise ArgumentError(
                f"{self._path} was begun with another model, or with other weights or settings in "
                "its files, so the job cannot resume. Give that model, or choose another output."
            )
