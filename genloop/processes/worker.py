"""The main program of a worker process, which `calls.py` starts.

It reads a function call from a file, makes the call, and writes the reply to the same file. The
reply cannot go to stdout, because execution providers print there.
"""

import faulthandler
import json
import os
import pkgutil
import shutil
import sys
import threading
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from genloop.processes.calls import begin_turns
from genloop_models.errors import GenloopError, GenloopWarning
from genloop_models.files import write_atomically

_PARENT_CHECK_SECONDS = 1


def main(call_file: Path) -> None:
    faulthandler.enable()  # A crash in a provider then prints the Python stack.
    call = json.loads(call_file.read_text("utf-8"))
    if call["takes_turns"]:
        begin_turns()
    watch_args = call["parent"], call_file.parent
    threading.Thread(target=_exit_with_parent, args=watch_args, daemon=True).start()
    reply: dict[str, Any] = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GenloopWarning)
        try:
            function = pkgutil.resolve_name(call["function"])
            reply["result"] = function(*call["with"])
        except (GenloopError, OSError) as error:
            reply["error"] = str(error)
        except Exception as error:
            traceback.print_exc()
            reply["error"] = f"{type(error).__name__}: {error}"
    reply["warnings"] = [str(warning.message) for warning in caught]
    write_atomically(call_file, json.dumps(reply).encode())


def _exit_with_parent(parent_pid: int, temp_folder: Path) -> None:
    """Block until the parent process ends, then delete `temp_folder` and exit this process."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_CHECK_SECONDS)
    shutil.rmtree(temp_folder, ignore_errors=True)
    os._exit(1)  # Otherwise this orphaned worker would keep holding the GPU.


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except KeyboardInterrupt:
        sys.exit(130)
