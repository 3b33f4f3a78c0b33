"""Runs the server in this process, with a log on standard error."""

import gc
import logging
import math
import os
import queue
import socket
import sys
import threading
import time
from contextlib import suppress

import uvicorn

from genloop import Model
from genloop.server.app import make_app
from genloop.server.settings import ServerSettings

_FINAL_WRITE_SECONDS = 2  # Added to the shutdown timeout, for sending clients the shutdown error.
# A decode step releases the GIL many times. With Python's default switch interval, a thread that
# reads a large request could keep the GIL for 5 ms each time.
_SWITCH_SECONDS = 0.0002
# A request is lost if it is sent just as the server closes an idle connection. So this is longer
# than clients and proxies keep theirs: 5 s in httpx, 60 s in nginx and 90 s in Go.
_IDLE_SECONDS = 120
_STANDARD_ERROR = 2
_MAX_QUEUED_LINES = 1000


class Server(uvicorn.Server):
    """A uvicorn server for one model.

    On shutdown, running requests get up to `shutdown_timeout` seconds to finish.
    """

    def __init__(self, model: Model, settings: ServerSettings) -> None:
        app = make_app(model, settings)
        self._service = app.state.service
        self._log = StderrLogHandler()
        longest = math.ceil(settings.shutdown_timeout) + _FINAL_WRITE_SECONDS
        config = uvicorn.Config(
            app,
            log_level="warning",
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=longest,
        )
        super().__init__(config)

    def run_on(self, listener: socket.socket) -> None:
        """Serve on a listening socket until a signal arrives.

        Before serving, this method shortens Python's thread switch interval, exempts existing
        objects from garbage collection, and starts the error log.
        """
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.freeze()  # A full collection stops every thread, so make it skip what is loaded.
        self._log.start()
        self.run([listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.begin_shutdown()
        await super().shutdown(sockets)
        self._log.flush()  # uvicorn raises the signal again, which ends the process at once.


class StderrLogHandler(logging.Handler):
    """A log handler that writes to standard error from a background thread, and never blocks.

    If standard error is a pipe that nobody reads, an ordinary handler would stall the server once
    the pipe filled up. This handler drops lines instead.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lines = queue.Queue[str](_MAX_QUEUED_LINES)

    def start(self) -> None:
        """Start logging genloop's warnings, and every refused or failed request."""
        logging.getLogger("genloop.server").setLevel(logging.INFO)
        logging.getLogger("genloop").addHandler(self)
        threading.Thread(target=self._write, name="genloop-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def flush(self) -> None:
        """Wait up to a second for the queued lines to be written."""
        deadline = time.monotonic() + 1
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.01)

    def _write(self) -> None:
        while True:
            line = self._lines.get() + "\n"
            # A blocked write to `sys.stderr` would hold a lock that Python needs in order to exit.
            with suppress(OSError):
                os.write(_STANDARD_ERROR, line.encode("ascii", "backslashreplace"))
            self._lines.task_done()
