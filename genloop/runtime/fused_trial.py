"""Tests that genloop's fused GPU kernels are correct and faster on this machine, before use.

The model runs first on the onnxruntime execution provider's kernels, and then on the fused kernels.
Each run is in a worker process with a time limit, and the result is cached on disk. The workers'
code is in `verify/fused_trial.py`.
"""

import logging
import os
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from genloop.kernels.gpu import Gpu, KernelError
from genloop.processes.calls import TEMP_DIR_VARIABLES, WorkerError, WorkerProcesses
from genloop.progress import progress_bar
from genloop.providers import verdicts
from genloop.providers.device import Device
from genloop.providers.verdicts import Verdict
from genloop_models.errors import format_bytes
from genloop_models.source.opening import Source
from genloop_models.store.fingerprints import digest

if TYPE_CHECKING:
    from genloop.runtime.loading import LoadOptions, PlannedModel

logger = logging.getLogger("genloop")

_PROVIDER_TIMEOUT = 3600
# The fused kernels' worker gets this long to compile, plus a multiple of the provider's time.
_COMPILING_SECONDS, _TIMEOUT_FACTOR = 300, 3


class FusedTrialError(KernelError):
    """Raised when a test on this GPU finds that the fused kernels are wrong, fail or are slower."""

    def __init__(self, verdict: Verdict, path: Path) -> None:
        super().__init__(
            f"in their trial on this GPU, the verdict was {verdict}. To repeat it, delete {path}"
        )
        self.verdict = verdict


def validate_fused_kernels(
    device: Device, source: Source, options: "LoadOptions", planned: "PlannedModel"
) -> tuple[Device, Verdict]:
    """Test genloop's fused GPU kernels against the provider's, unless a result is cached on disk.

    The test tries several kernel launch settings. Return a copy of `device` that uses the fastest
    of them, together with the test's result.

    Raise `KernelError` if the fused kernels crash, are inaccurate or are slower than the
    provider's. Slower kernels are accepted if the user passed `fused_decode=True`.
    """
    assistant = planned.drafter[0].lowering.program if planned.drafter else None
    path = verdicts.verdict_path(device, digest(planned.prepared.lowering.program, assistant))
    if not (verdict := verdicts.read(path)):
        with ExitStack() as stack:
            with suppress(OSError):  # Two trials at once would spoil each other's times.
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path.with_name("lock")))
            if not (verdict := verdicts.read(path)):
                load_options = _worker_load_options(options, device)
                verdict = _run_trial(_model_label(planned), source, load_options)
                verdicts.write(path, verdict)
    if not verdict.is_correct or (verdict.outcome == "slower" and not options.fused_decode):
        raise FusedTrialError(verdict, path)

    def make_gpu() -> Gpu:
        assert device.make_gpu is not None
        gpu, fastest = device.make_gpu(), verdict.fastest_settings_name
        gpu.settings_by_name = {fastest: gpu.settings_by_name[fastest]}
        return gpu

    return replace(device, make_gpu=make_gpu), verdict


def _run_trial(model_label: str, source: Source, load_options: dict[str, Any]) -> Verdict:
    """Compare the logits and speed of genloop's fused GPU kernels with the execution provider's.

    Each set of kernels runs in a worker process. If the fused kernels crash, the returned outcome
    is "failed". Raise `KernelError` if nothing was learnt about them, because memory ran out or the
    provider's own run failed.
    """

    def call(name: str, timeout: float, *args: object) -> Any:
        workers = WorkerProcesses(lambda log: logger.debug("The trial printed:\n%s", log), timeout)
        # Share our temporary folder: the provider caches its autotuning there, for this load too.
        folders = dict.fromkeys(TEMP_DIR_VARIABLES, tempfile.gettempdir())
        folders |= {name: os.environ[name] for name in folders if name in os.environ}
        function = f"genloop.verify.fused_trial:{name}"  # Imported only by the worker.
        return workers.call(function, os.fspath(source), load_options, *args, environment=folders)

    with (
        progress_bar("Trying the fused kernels on this GPU") as report,
        tempfile.TemporaryDirectory(prefix="genloop-", ignore_cleanup_errors=True) as folder,
    ):
        baseline_path, started = str(Path(folder, "provider.npz")), time.monotonic()
        report(0, 2)
        try:
            call("record_baseline", _PROVIDER_TIMEOUT, baseline_path)
        except (WorkerError, OSError) as error:
            raise KernelError(
                f"the provider failed in their trial. {_short_message(error)}"
            ) from None
        report(1, 2)
        seconds = _COMPILING_SECONDS + _TIMEOUT_FACTOR * (time.monotonic() - started)
        try:
            found = call("check_fused_kernels", round(seconds), baseline_path)
        except WorkerError as error:
            found = {"outcome": "failed", "reason": _short_message(error)}
        report(2, 2)
    # The caller caches any verdict, so a temporary shortage of memory must not become one.
    if found is None:
        raise KernelError("memory ran out in their trial")
    return Verdict(model_label, **found)


def _short_message(failure: Exception) -> str:
    return f"{failure!s:.1000}".rstrip(".")


def _model_label(planned: "PlannedModel") -> str:
    """Return a display label for a model, made of its family, precision and size."""
    size = format_bytes(planned.prepared.graphs["decoder"].weight_bytes)
    family = planned.package.model_type or "a model"
    label = f"{family} in {planned.prepared.plan.precision}, {size}"
    return f"{label}, with a drafter" if planned.drafter else label


def _worker_load_options(options: "LoadOptions", device: Device) -> dict[str, Any]:
    """Convert the load options to JSON, for the worker processes that test the fused kernels.

    The KV cache limits are removed, so that the test's prompt always fits.
    """
    limits = {name: None for name in asdict(options) if name.endswith("cache_bytes")}
    given = asdict(options) | limits | {"provider": device.provider.name, "needs_tokenizer": False}
    return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}
