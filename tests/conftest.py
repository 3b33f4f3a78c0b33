import builtins
import gc
import io
import logging
import os
import sys
import warnings
from functools import cache

import pytest
import typer.main
from hypothesis import HealthCheck, settings

import genloop
from genloop.cli import main
from genloop.engine import timing
from genloop_models import files, in_use
from genloop_models.source.opening import open_checkpoint

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# For xdist's workers and other subprocesses, in which BLAS's idle threads would spin on busy cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# No test outlives a power cut, so waiting for the disk would only cost time.
os.fsync = lambda descriptor: None

# Typer would build all of the commands from their signatures again for each run of one.
typer.main.get_command = cache(typer.main.get_command)

# A graph is a great many small objects. At Python's default, collecting them takes up to a third
# of a test's time, since each full collection also walks every model that the tests share.
gc.set_threshold(500_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Modules and tests live until the end, so no garbage collection need walk them.


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep converted packages and rewritten graphs out of the user's cache."""
    os.environ["GENLOOP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def shared_builds(tmp_path_factory):
    """Let all of a run's tests and xdist workers share the host's builds of the GPU kernels."""
    own = tmp_path_factory.getbasetemp()
    run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ.setdefault("GENLOOP_TEST_BUILDS", str(run / "host_builds"))


@pytest.fixture(autouse=True, scope="session")
def draft_clock():
    """The lengths of drafts follow measured times. By this clock, every forward call takes a second
    and nothing else takes any time, so that tests are repeatable and tiny models draft too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "clock", lambda: 0.0)
        record = timing.StepTimes.record
        patch.setattr(
            timing.StepTimes, "record", lambda times, n, took: record(times, n, took or 1)
        )
        yield


@pytest.fixture(autouse=True)
def no_logged_warnings(request, caplog):
    """A fall from a fast path gives right answers, so only its log record can fail a test."""
    yield
    if not request.node.get_closest_marker("logs_warnings"):
        records = [r for r in caplog.get_records("call") if r.name.startswith("genloop")]
        assert [r.getMessage() for r in records if r.levelno >= logging.WARNING] == []


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process. Returns its status, output and error output."""

    def run(*arguments, stdin=b""):
        # Windows cannot delete a file that an earlier command left open.
        if arguments[:1] == ("rm",) and os.name == "nt":
            gc.collect()
        monkeypatch.setattr(sys, "argv", ["genloop", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        with pytest.raises(SystemExit) as ended, warnings.catch_warnings():
            warnings.simplefilter("always", genloop.GenloopWarning)
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def impatient(monkeypatch):
    """Do not wait for open files to be closed."""
    monkeypatch.setattr(in_use, "RETRY_SECONDS", 0)
    monkeypatch.setattr(files, "_FOLDER_RETRY_SECONDS", 0)


@pytest.fixture
def remote_lookups(monkeypatch):
    """A list of the system calls that were given a path on host.invalid. None of them is made."""
    lookups = []

    def stub(module, name):
        function = getattr(module, name)

        def call(path=".", *arguments, **options):
            if "host.invalid" not in str(path):
                return function(path, *arguments, **options)
            lookups.append((name, str(path)))
            raise FileNotFoundError(path)

        monkeypatch.setattr(module, name, call)

    for module, names in (
        (os, "stat lstat open readlink scandir listdir access"),
        (os.path, "realpath exists lexists isfile isdir islink"),
        (io, "open"),
        (builtins, "open"),
    ):
        for name in names.split():
            stub(module, name)
    return lookups


@pytest.fixture(scope="session")
def any_oga():
    try:
        return pytest.importorskip("onnxruntime_genai")
    except ImportError as cause:
        pytest.skip(f"onnxruntime-genai does not load with this onnxruntime: {cause}")


@pytest.fixture(scope="session")
def oga(any_oga):
    """A version of onnxruntime-genai that runs Gemma-4."""
    return pytest.importorskip("onnxruntime_genai", minversion="0.18")


@pytest.fixture(scope="session")
def default_model():
    try:
        return open_checkpoint(genloop.DEFAULT_MODEL)
    except genloop.ModelError as error:
        if "cannot be reached" not in str(error):
            raise
        pytest.skip(str(error))
