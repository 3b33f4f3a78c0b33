"""Calling a function in a process of its own, so that it may crash and may load any library."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import PIPE
from typing import IO, Any, NamedTuple

import psutil

from genloop.bench.gpu_memory import PeakMeter
from genloop.processes import turns
from genloop_models.errors import GenloopError, GenloopWarning

# Python reads the first of these, and Windows the second. The HIP provider reads TEMP on Linux too.
TEMPORARY_VARIABLES = ("TMPDIR", "TMP", "TEMP")
_LOG_LINES = 40


class WorkerError(GenloopError):
    """The function raised, or its process crashed or ran out of time."""


class _Call(NamedTuple):
    command: list[str]
    variables: dict[str, str]
    exchange: Path  # Holds the call, and afterwards its outcome.


@dataclass(frozen=True)
class WorkerProcesses:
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
        with _prepared(function, arguments, environment or {}, takes_turns=False) as call:
            with self._output(call) as output:
                status = run_watched(call.command, meter, call.variables, output, self.timeout)
            return self._result(call, status)

    def call_in_turns(
        self, function: Callable[..., Any], *arguments: Any, environment: Mapping[str, str]
    ) -> Generator[None, None, Any]:
        """As `call`, but each `next` lets the function run only until it calls `turns.wait`.

        The generator returns the result. There is no timeout.
        """
        with _prepared(function, arguments, environment, takes_turns=True) as call:
            with (
                self._output(call) as output,
                subprocess.Popen(
                    call.command, 0, env=call.variables, stdin=PIPE, stdout=PIPE, stderr=output
                ) as process,
            ):
                assert process.stdin and process.stdout
                try:
                    while signal_byte := process.stdout.read(1):
                        if signal_byte == turns.SIGNAL:
                            yield
                            with suppress(OSError):  # If it has died, its status will say how.
                                process.stdin.write(turns.SIGNAL)
                    process.wait()
                finally:
                    _kill_tree(process)
            return self._result(call, process.returncode)

    @contextmanager
    def _output(self, call: _Call) -> Iterator[IO[Any] | None]:
        if not self.on_log:
            yield sys.__stderr__
            return
        log = call.exchange.with_name("log")
        with log.open("wb") as output:
            yield output
        lines = log.read_text("utf-8", errors="replace").splitlines()
        if len(lines) > _LOG_LINES:
            lines[:-_LOG_LINES] = [f"({len(lines) - _LOG_LINES:,} earlier lines are left out)"]
        if lines:
            self.on_log("\n".join(lines))

    def _result(self, call: _Call, status: int | None) -> Any:
        reply = json.loads(call.exchange.read_text("utf-8"))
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


@contextmanager
def _prepared(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    environment: Mapping[str, str],
    takes_turns: bool,
) -> Iterator[_Call]:
    with tempfile.TemporaryDirectory(prefix="genloop-", ignore_cleanup_errors=True) as folder:
        exchange, private = Path(folder, "call.json"), Path(folder, "tmp")
        private.mkdir()
        request: dict[str, Any] = {
            "module": function.__module__,
            "name": function.__name__,
            "with": arguments,
        }
        request |= {"parent": os.getpid(), "takes_turns": takes_turns}
        exchange.write_text(json.dumps(request), "utf-8")
        variables = {**os.environ, **dict.fromkeys(TEMPORARY_VARIABLES, str(private))}
        variables |= {"PYTHONIOENCODING": "utf-8", **environment}
        command = [sys.executable, "-P", "-m", "genloop.processes.worker", str(exchange)]
        yield _Call(command, variables, exchange)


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
            _kill_tree(process)


def _kill_tree(started: subprocess.Popen[bytes]) -> None:
    """On Windows, a virtual environment's python.exe only starts the real one."""
    if started.poll() is not None:
        return
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(started.pid)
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
