"""Calling a function in a process of its own, so that it may crash and may load any library."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import psutil

from genloop.providers.gpu_memory import PeakMeter
from genloop_models.errors import GenloopError, GenloopWarning

# Python reads the first of these, and Windows the second. The HIP provider reads TEMP on Linux too.
_TEMPORARY_VARIABLES = ("TMPDIR", "TMP", "TEMP")
_LOG_LINES = 40


class WorkerError(GenloopError):
    """The function raised, or its process crashed or ran out of time."""


@dataclass(frozen=True)
class Workers:
    """Starts worker processes, each with a temporary folder of its own."""

    # Gets the end of what each process printed. With None, processes print to standard error.
    on_log: Callable[[str], None] | None = None
    timeout: float | None = None  # Seconds for each process.
    warned: set[str] = field(default_factory=set)  # Every process would repeat a load's warnings.

    def call(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        environment: Mapping[str, str] | None = None,
        meter: PeakMeter | None = None,
    ) -> Any:
        """The function is one at a module's top level. Its arguments and result travel as JSON."""
        with tempfile.TemporaryDirectory(prefix="genloop-", ignore_cleanup_errors=True) as folder:
            exchange, private = Path(folder, "call.json"), Path(folder, "tmp")
            private.mkdir()
            call = {"module": function.__module__, "name": function.__name__, "with": arguments}
            exchange.write_text(json.dumps(call | {"parent": os.getpid()}), "utf-8")
            variables = {**os.environ, **dict.fromkeys(_TEMPORARY_VARIABLES, str(private))}
            variables |= {"PYTHONIOENCODING": "utf-8", **(environment or {})}
            command = [sys.executable, "-P", "-m", "genloop.bench.worker", str(exchange)]
            status = self._run(command, variables, meter, Path(folder, "log"))
            reply = json.loads(exchange.read_text("utf-8"))
        for message in reply.get("warnings", ()):
            if message not in self.warned:
                self.warned.add(message)
                warnings.warn(message, GenloopWarning, stacklevel=2)
        if "error" in reply:
            raise WorkerError(reply["error"])
        if status is None:
            raise WorkerError(f"Its process was stopped after {self.timeout:g} seconds.")
        if status or "result" not in reply:
            when = " as it shut down" if "result" in reply else ""
            raise WorkerError(f"Its process {_describe_exit(status, when)}")
        return reply["result"]

    def _run(
        self, command: list[str], variables: dict[str, str], meter: PeakMeter | None, log: Path
    ) -> int | None:
        if not self.on_log:
            return run_watched(command, meter, variables, sys.__stderr__, self.timeout)
        with log.open("wb") as output:
            status = run_watched(command, meter, variables, output, self.timeout)
        lines = log.read_text("utf-8", errors="replace").splitlines()
        if len(lines) > _LOG_LINES:
            lines[:-_LOG_LINES] = [f"({len(lines) - _LOG_LINES:,} earlier lines are left out)"]
        if lines:
            self.on_log("\n".join(lines))
        return status


def run_watched(
    command: Sequence[str],
    meter: PeakMeter | None,
    variables: Mapping[str, str] | None = None,
    output: IO[Any] | None = None,
    timeout: float | None = None,
) -> int | None:
    """A command's exit status, or None if it ran out of time. The meter is read while it runs."""
    started = time.monotonic()
    with subprocess.Popen(command, env=variables, stdout=output, stderr=output) as process:
        try:
            while timeout is None or time.monotonic() - started < timeout:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(meter.interval if meter else timeout)
                if meter:
                    meter.read(process.pid)
            return None
        finally:
            if process.poll() is None:
                _kill_tree(process.pid)


def _kill_tree(pid: int) -> None:
    """On Windows, a virtual environment's python.exe only starts the real one."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _describe_exit(status: int, when: str) -> str:
    if status >= 0:
        # Windows gives a crash as a status, which is known by its hexadecimal form.
        return f"ended with status {status if status < 256 else hex(status)}{when}."
    name = signal.strsignal(-status) or "unknown"
    advice = " Is memory short?" if -status == getattr(signal, "SIGKILL", None) else ""
    return f"was ended by signal {-status} ({name}){when}.{advice}"
