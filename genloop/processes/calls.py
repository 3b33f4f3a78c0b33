"""Calls a function in a worker process, where it may crash or load any library without harm."""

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
from typing import IO, Any, NamedTuple, Protocol

import psutil

from genloop_models.errors import GenloopError, GenloopWarning

# Python reads the first of these, and Windows the second. The HIP provider reads TEMP on Linux too.
TEMPORARY_VARIABLES = ("TMPDIR", "TMP", "TEMP")
_LOG_LINES = 40
# A worker writes this byte to end its turn, and reads it to begin the next one.
_TURN_SIGNAL = b"\x06"
_turn_channels: list[int] = []  # Empty unless this process is a worker that takes turns.


class WorkerError(GenloopError):
    """A worker's function raised an exception, or its process crashed or timed out."""


class Meter(Protocol):
    """Samples a running process, such as for its memory use, every `interval` seconds."""

    interval: float

    def read(self, pid: int) -> None: ...


class _Call(NamedTuple):
    command: list[str]
    variables: dict[str, str]
    exchange: Path  # A JSON file that holds the request, until the worker writes its reply there.


@dataclass(frozen=True)
class WorkerProcesses:
    """Calls functions, each in a new process with a temporary folder of its own."""

    # Receives the last lines of each process's output. With None, the output goes to stderr.
    on_log: Callable[[str], None] | None = None
    timeout: float | None = None  # Seconds for each process.
    # The warnings already passed on, since every process that loads a model repeats the same ones.
    warned: set[str] = field(default_factory=set)

    def call(
        self,
        function: Callable[..., Any] | str,
        *arguments: Any,
        environment: Mapping[str, str] | None = None,
        meter: Meter | None = None,
    ) -> Any:
        """Call a module-level function in a new process, and return its result.

        Give the function itself, or "module:name" to avoid importing it in this process. Its
        arguments and its result must be JSON values.
        """
        with _prepared(function, arguments, environment or {}, takes_turns=False) as call:
            with self._output(call) as output:
                status = run_watched(call.command, meter, call.variables, output, self.timeout)
            return self._result(call, status)

    def call_in_turns(
        self, function: Callable[..., Any], *arguments: Any, environment: Mapping[str, str]
    ) -> Generator[None, None, Any]:
        """Run a function like `call`, but pause it each time that it calls `wait_for_turn`.

        Each `next` resumes the function, and the generator returns its result. There is no timeout.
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
                        if signal_byte == _TURN_SIGNAL:
                            yield
                            with suppress(OSError):  # A dead worker's status will say why.
                                process.stdin.write(_TURN_SIGNAL)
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


def begin_turns() -> None:
    """Set up a worker that its parent will pause and resume, through `call_in_turns`.

    The worker signals each pause on stdout, so ordinary output is redirected to stderr.
    """
    _turn_channels.append(os.dup(1))
    os.dup2(2, 1)


def wait_for_turn() -> None:
    """Block until the parent resumes this worker. Outside `call_in_turns`, do nothing."""
    for channel in _turn_channels:
        os.write(channel, _TURN_SIGNAL)
        os.read(0, 1)


@contextmanager
def _prepared(
    function: Callable[..., Any] | str,
    arguments: Sequence[Any],
    environment: Mapping[str, str],
    takes_turns: bool,
) -> Iterator[_Call]:
    """Write a function call to a temporary file, and yield the worker command that will run it.

    The result also holds the worker's environment variables and the file's path.
    """
    if not isinstance(function, str):
        function = f"{function.__module__}:{function.__name__}"
    with tempfile.TemporaryDirectory(prefix="genloop-", ignore_cleanup_errors=True) as folder:
        exchange, private = Path(folder, "call.json"), Path(folder, "tmp")
        private.mkdir()
        request = {
            "function": function,
            "with": arguments,
            "parent": os.getpid(),
            "takes_turns": takes_turns,
        }
        exchange.write_text(json.dumps(request), "utf-8")
        variables = {**os.environ, **dict.fromkeys(TEMPORARY_VARIABLES, str(private))}
        variables |= {"PYTHONIOENCODING": "utf-8", **environment}
        command = [sys.executable, "-P", "-m", "genloop.processes.worker", str(exchange)]
        yield _Call(command, variables, exchange)


def run_watched(
    command: Sequence[str],
    meter: Meter | None,
    variables: Mapping[str, str] | None = None,
    output: IO[Any] | None = None,
    timeout: float | None = None,
) -> int | None:
    """Run a command while polling `meter`. Return its exit status, or None if it timed out."""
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
    """Kill a process and its children, since a Windows venv's python.exe is only a launcher."""
    if started.poll() is not None:
        return
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(started.pid)
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _describe_exit(status: int, when: str) -> str:
    if status >= 0:
        # Windows reports a crash as a large status, which is documented in hexadecimal.
        return f"ended with status {status if status < 256 else hex(status)}{when}."
    name = signal.strsignal(-status) or "unknown"
    advice = " Is memory short?" if -status == getattr(signal, "SIGKILL", None) else ""
    return f"was ended by signal {-status} ({name}){when}.{advice}"
