import json
import os

import pytest

from genloop import GenloopError
from genloop.processes.calls import WorkerError, WorkerProcesses


@pytest.fixture
def in_workers(tmp_path, monkeypatch):
    """Return a function that makes every later Python process run some code first."""

    def install(code):
        (folder := tmp_path / "site").mkdir()
        (folder / "sitecustomize.py").write_text(code, "utf-8")
        paths = filter(None, (str(folder), os.environ.get("PYTHONPATH")))
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))

    return install


@pytest.fixture
def in_process(monkeypatch):
    """Run workers' functions in this process, since each new process takes about a second.

    Return a set, to which a test adds the names of the functions that do need a process.
    """
    isolated, real = set(), WorkerProcesses.call

    def call(workers, function, *arguments, **options):
        if function.__name__ in isolated:
            return real(workers, function, *arguments, **options)
        try:
            return json.loads(json.dumps(function(*json.loads(json.dumps(arguments)))))
        except (GenloopError, OSError) as error:
            raise WorkerError(str(error)) from None

    monkeypatch.setattr(WorkerProcesses, "call", call)
    return isolated
