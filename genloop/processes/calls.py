"""Calls a function in a separate worker process.

The caller survives if the function crashes, and never loads the function's native libraries.
"""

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
TEMP_DIR_VARIABLES = ("TMPDIR", "TMP", "TEMP")
_MAX_LOG_LINES = 40
# A worker writes this byte to end its turn, and reads it to begin the next one.
_TURN_SIGNAL = b"\x06"
_turn_channels: list[int] = []  # Empty unless this process is a worker that takes turns.


class WorkerError(GenloopError):
    """A worker's function raised an exception, or its process crashed or timed out."""


class ProcessMonitor(Protocol):
    """Measures a running process, such as its memory use, every `interval` seconds."""

    interval: float

    def read(self, pid: int) -> None: ...


class _WorkerCall(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    call_file: Path  # A JSON file that holds the request, until the worker writes its reply there.


@dataclass(frozen=True)
class WorkerProcesses:
    """Runs each function call in a new worker process, which has its own temporary folder."""

    # Receives the last lines of each process's output. With None, the output goes to stderr.
    on_log: Callable[[str], None] | None = None
    timeout: float | None = None  # Seconds for each process.
    # The warnings already passed on, since every process that loads a model repeats the same ones.
    shown_warnings: set[str] = field(default_factory=set)

    def call(
        self,
        function: Callable[..., Any] | str,
        *arguments: Any,
        environment: Mapping[str, str] | None = None,
        meter: ProcessMonitor | None = None,
    ) -> Any:
        """Call a module-level function in a new process, and return the function's result.

        `function` may also be a "module:name" string, which avoids importing the module in this
        process. The arguments and the result must be JSON values. `environment` holds extra
        environment variables for the worker. `meter` is polled while the worker runs.
        """
        with _prepare_call(function, arguments, environment or {}, takes_turns=False) as call:
            with self._capture_output(call) as output:
                status = run_monitored(call.command, meter, call.environment, output, self.timeout)
            return self._read_result(call, status)

    def call_in_turns(
        self, function: Callable[..., Any], *arguments: Any, environment: Mapping[str, str]
    ) -> Generator[None, None, Any]:
        """Call a function in a new process, and return a generator that controls when it runs.

        Each `next` on the generator runs the function up to its next call of `wait_for_turn`. When
        the function returns, `next` raises StopIteration with the result as its value.
        `self.timeout` does not apply.
        """
        with _prepare_call(function, arguments, environment, takes_turns=True) as call:
            with (
                self._capture_output(call) as output,
                subprocess.Popen(
                    call.command, 0, env=call.environment, stdin=PIPE, stdout=PIPE, stderr=output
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
            return self._read_result(call, process.returncode)

    @contextmanager
    def _capture_output(self, call: _WorkerCall) -> Iterator[IO[Any] | None]:
        if not self.on_log:
            yield sys.__stderr__
            return
        log = call.call_file.with_name("log")
        with log.open("wb") as output:
            yield output
        lines = log.read_text("utf-8", errors="replace").splitlines()
        if (excess := len(lines) - _MAX_LOG_LINES) > 0:
            lines[:excess] = [f"({excess:,} earlier lines are left out)"]
        if lines:
            self.on_log("\n".join(lines))

    def _read_result(self, call: _WorkerCall, exit_status: int | None) -> Any:
        reply = json.loads(call.call_file.read_text("utf-8"))
        for message in reply.get("warnings", ()):
            if message not in self.shown_warnings:
                self.shown_warnings.add(message)
                warnings.warn(message, GenloopWarning, stacklevel=2)
        if "error" in reply:
            raise WorkerError(reply["error"])
        if exit_status is None:
            raise WorkerError(f"Its process was stopped after {self.timeout:g} seconds.")
        if exit_status or "result" not in reply:
            when = " as it shut down" if "result" in reply else ""
            raise WorkerError(f"Its process {_describe_exit(exit_status, when)}")
        return reply["result"]


def begin_turns() -> None:
    """Enable `wait_for_turn` in this worker process, so that its parent can control when it runs.

    The original stdout is reserved for telling the parent that the worker has paused. Anything
    printed from now on goes to stderr instead.
    """
    _turn_channels.append(os.dup(1))
    os.dup2(2, 1)


def wait_for_turn() -> None:
    """Pause this worker process until its parent lets it continue.

    Benchmark workers call this between runs, so that only one of them runs at a time. It does
    nothing unless the worker was started by `WorkerProcesses.call_in_turns`.
    """
    for channel in _turn_channels:
        os.write(channel, _TURN_SIGNAL)
        os.read(0, 1)


@contextmanager
def _prepare_call(
    function: Callable[..., Any] | str,
    arguments: Sequence[Any],
    environment: Mapping[str, str],
    takes_turns: bool,
) -> Iterator[_WorkerCall]:
    """Yield what is needed to start a worker process that will call `function`.

    That is a command line, an environment, and a temporary file with the function's name and
    arguments. Set `takes_turns` to let the function pause itself with `wait_for_turn`.
    """
    if not isinstance(function, str):
        function = f"{function.__module__}:{function.__name__}"
    with tempfile.TemporaryDirectory(prefix="genloop-", ignore_cleanup_errors=True) as folder:
        call_file, private = Path(folder, "call.json"), Path(folder, "tmp")
        private.mkdir()
        request = {
            "function": function,
            "with": arguments,
            "parent": os.getpid(),
            "takes_turns": takes_turns,
        }
        call_file.write_text(json.dumps(request), "utf-8")
        variables = {**os.environ, **dict.fromkeys(TEMP_DIR_VARIABLES, str(private))}
        variables |= {"PYTHONIOENCODING": "utf-8", **environment}
        command = [sys.executable, "-P", "-m", "genloop.processes.worker", str(call_file)]
        yield _WorkerCall(command, variables, call_file)


def run_monitored(
    command: Sequence[str],
    meter: ProcessMonitor | None,
    environment: Mapping[str, str] | None = None,
    output: IO[Any] | None = None,
    timeout: float | None = None,
) -> int | None:
    """Run a command, polling `meter` until the command exits.

    Return the exit status, or None after a timeout. `environment` replaces the inherited variables.
    `output` receives both stdout and stderr.
    """
    started = time.monotonic()
    with subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process:
        try:
            while timeout is None or time.monotonic() - started < timeout:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(meter.interval if meter else timeout)
                if meter:
                    meter.read(process.pid)
            return None
        finally:
            _kill_tree(process)


def _kill_tree(popen: subprocess.Popen[bytes]) -> None:
    """Kill a process and all its descendants.

    On Windows, a virtual environment's python.exe is only a launcher, and the real interpreter is
    its child.
    """
    if popen.poll() is not None:
        return
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(popen.pid)
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _describe_exit(status: int, suffix: str) -> str:
    if status >= 0:
        # Windows reports a crash as a large status, which is documented in hexadecimal.
        return f"ended with status {status if status < 256 else hex(status)}{suffix}."
    name = signal.strsignal(-status) or "unknown"
    advice = " Is memory short?" if -status == getattr(signal, "SIGKILL", None) else ""
    return f"was ended by signal {-status} ({name}){suffix}.{advice}"
