"""Runs the stages of `genloop report`, which are called parts.

If a part fails or crashes, the failure is recorded and the remaining parts still run.
"""

import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from genloop.bench.job import BenchJob
from genloop.bench.records import Record
from genloop.bench.sweep import Arm, PreparedArm, RowShape, Sweep, prepare_arm
from genloop.processes.calls import WorkerProcesses
from genloop.report.diagnosis import diagnose
from genloop_models.errors import GenloopError, GenloopWarning

PART_NAMES = ("doctor", "load", "verify", "compile", "reload", "text", "other kernels", "images")
_IMAGE_SIZE = (896, 672)


@dataclass
class ReportPart:
    """The outcome of one step of the `genloop report` command, such as loading or benchmarking."""

    # "not run" and "unfinished" remain only in a report that was killed.
    status: Literal["not run", "unfinished", "passed", "failed", "skipped"] = "not run"
    reason: str | None = None  # Why it failed or was skipped.
    seconds: float | None = None
    result: dict[str, Any] | None = None
    records: list[Record] = field(default_factory=list)  # Results in `bench`'s format.
    warnings: list[str] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)  # The end of what each process printed.


class _SkippedError(Exception):
    """Signals that a stage of the report does not apply to this model or provider."""


@dataclass(frozen=True)
class ReportRequest:
    """The settings of a `genloop report` run: the model to test, and how to benchmark it."""

    job: BenchJob  # The model, its load arguments, the number of runs, and any image to use.
    model_label: str
    shapes: Sequence[RowShape]
    num_rounds: int
    timeout: float  # Seconds for each worker process.


class ReportRunner:
    """Runs the stages (parts) of a report, such as verifying and benchmarking.

    Each part runs in worker processes. `on_change` is called whenever a part's status or results
    change.
    """

    def __init__(
        self,
        request: ReportRequest,
        log: Callable[[str], None],
        on_change: Callable[[dict[str, ReportPart]], None],
    ) -> None:
        self._request, self._log, self._on_change = request, log, on_change
        self._job = request.job
        self._parts = {name: ReportPart() for name in PART_NAMES}
        self._warned: set[str] = set()
        self._prepared_arm: PreparedArm | None = None

    def run(self) -> dict[str, ReportPart]:
        with tempfile.TemporaryDirectory(prefix="genloop-", ignore_cleanup_errors=True) as folder:
            compiled, image_file = str(Path(folder, "compiled")), Path(folder, "picture.png")
            self._run_part("doctor", self._doctor)
            self._run_part("load", self._load)
            self._run_part("verify", self._verify, self._job.source, self._job.load, None)
            self._run_part("compile", self._compile, compiled)
            self._run_part("reload", self._reload, compiled)
            self._run_part("text", self._bench_text)
            self._run_part("other kernels", self._bench_other_kernels)
            self._run_part("images", self._bench_images, image_file)
        return self._parts

    def _run_part(self, name: str, part_function: Callable[..., None], *arguments: Any) -> None:
        """Run the report stage called `name`, and record its status, time and warnings.

        `part_function` is called with the stage's `ReportPart`, a `WorkerProcesses` and
        `arguments`. An exception fails only this stage.
        """
        part, started = self._parts[name], time.perf_counter()
        self._log(f"Part {PART_NAMES.index(name) + 1} of {len(PART_NAMES)}: {name}")
        part.status = "unfinished"
        self._on_change(self._parts)
        workers = WorkerProcesses(part.logs.append, self._request.timeout, self._warned)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", GenloopWarning)
            try:
                part_function(part, workers, *arguments)
                part.status = "passed"
            except _SkippedError as reason:
                part.status, part.reason = "skipped", str(reason)
            except (GenloopError, OSError) as error:
                part.status, part.reason = "failed", str(error)
            except Exception as error:
                part.status, part.reason = "failed", f"{type(error).__name__}: {error}"
                part.logs.append(traceback.format_exc())
        part.warnings += dict.fromkeys(str(warning.message) for warning in caught)
        part.seconds = time.perf_counter() - started
        self._log(f"  {part.status.capitalize()}. {part.reason or ''}".rstrip())
        self._on_change(self._parts)

    def _doctor(self, part: ReportPart, workers: WorkerProcesses) -> None:
        library = self._job.load.get("ep_library")
        part.result = facts = workers.call(diagnose, [library] if library else [])
        if facts["problems"]:
            raise GenloopError(" ".join(facts["problems"]))

    def _load(self, part: ReportPart, workers: WorkerProcesses) -> None:
        self._prepared_arm = prepare_arm(self._make_arm(image=None), workers)
        resolved = self._prepared_arm.resolved
        part.result = resolved.identity | {"context_length": resolved.context_length}

    def _verify(
        self,
        part: ReportPart,
        workers: WorkerProcesses,
        source: str,
        load_args: dict[str, Any],
        reference_source: str | None,
    ) -> None:
        part.result = found = workers.call(verify, source, load_args, reference_source)
        if failed := [path for path, check in found["checks"].items() if not check["passes"]]:
            raise GenloopError(f"These paths failed: {', '.join(failed)}.")

    def _compile(self, part: ReportPart, workers: WorkerProcesses, output: str) -> None:
        found = workers.call(compile_package, self._job.source, self._job.load, output)
        if "skipped" in found:
            raise _SkippedError(found["skipped"])
        part.result = found

    def _reload(self, part: ReportPart, workers: WorkerProcesses, compiled_dir: str) -> None:
        """Load the compiled model from `compiled_dir` in a new process, and check its logits.

        The reference is the uncompiled model. Store the comparison and load time in `part.result`.
        """
        made = self._parts["compile"].result
        if not made:
            raise _SkippedError("Nothing was compiled.")
        load = self._job.converted_load_args()
        load["provider"] = made["provider"]
        job = replace(self._job, source=compiled_dir, load=load, image=None)
        seconds = prepare_arm(Arm("compiled", job, ""), workers).resolved.identity["first_load_s"]
        try:
            self._verify(part, workers, compiled_dir, load, made["original"])
        finally:
            part.result = (part.result or {}) | {"load_s": seconds}

    def _bench_text(self, part: ReportPart, workers: WorkerProcesses) -> None:
        arm = self._prepared_arm or prepare_arm(self._make_arm(image=None), workers)
        self._run_sweep(part, workers, arm)

    def _bench_other_kernels(self, part: ReportPart, workers: WorkerProcesses) -> None:
        """Repeat the text benchmark on the kernels that genloop did not choose, for comparison.

        On some GPUs, a model's first load times genloop's fused kernels against the provider's, and
        picks the faster. If no such choice was made, this stage is skipped.
        """
        verified = self._parts["verify"].result or {}
        if not (verdict := verified.get("verdict")):
            raise _SkippedError("No trial chose between the provider's kernels and the fused ones.")
        if verdict["outcome"] not in ("quicker", "slower"):
            raise GenloopError(f"The fused kernels' verdict is {verdict['summary']}.")
        part.result = choice = {"fused_decode": not verified["fused_decode"]}
        job = replace(self._job, load=self._job.load | choice, image=None)
        name = "genloop, fused" if choice["fused_decode"] else "genloop, unfused"
        arm = prepare_arm(Arm(name, job, self._request.model_label), workers)
        self._run_sweep(part, workers, arm)

    def _bench_images(self, part: ReportPart, workers: WorkerProcesses, image_file: Path) -> None:
        if self._prepared_arm and not self._prepared_arm.resolved.has_vision:
            raise _SkippedError("The model has no vision encoder.")
        if not find_spec("PIL"):
            raise _SkippedError("Images need `pip install pillow`, which is the `images` extra.")
        image = self._job.image or _write_test_image(image_file)
        self._run_sweep(part, workers, prepare_arm(self._make_arm(image), workers))

    def _run_sweep(self, part: ReportPart, workers: WorkerProcesses, arm: PreparedArm) -> None:
        """Benchmark `arm`, a model configuration, at each requested prompt and completion length.

        The results go into `part`. Lengths that exceed the context are skipped with a warning.
        """
        shapes = []
        for shape in self._request.shapes:
            if reason := arm.why_too_long(shape):
                part.warnings.append(f"A row is left out: {reason}")
            else:
                shapes.append(shape)
        if not shapes:
            raise GenloopError("No length fits the model's context. Shorten -l or -g.")
        sweep = Sweep([arm], shapes, self._request.num_rounds, "mean", workers, self._log_indented)
        for row in sweep.run():
            part.records += row
            self._on_change(self._parts)
        if errors := [record["error"] for record in part.records if record["error"]]:
            raise GenloopError(f"{len(errors)} of {len(shapes)} rows failed. {errors[0]}")

    def _make_arm(self, image: str | None) -> Arm:
        return Arm("genloop", replace(self._job, image=image), self._request.model_label)

    def _log_indented(self, line: str) -> None:
        self._log(f"  {line}")


def _write_test_image(path: Path) -> str:
    """Save a gradient image as the input for an image benchmark, and return its path.

    Any picture will do, since a vision encoder's time depends only on the image's size.
    """
    from PIL import Image

    Image.radial_gradient("L").resize(_IMAGE_SIZE).convert("RGB").save(path)
    return str(path)


def verify(source: str, load_args: dict[str, Any], reference_source: str | None) -> dict[str, Any]:
    """Check a model's logits against a CPU run, as `genloop verify` does, and return JSON.

    This function runs in a worker process. `load_args` holds the arguments for `genloop.load`. If
    `source` is precompiled (EPContext), the CPU runs the uncompiled `reference_source` instead.
    """
    from genloop.runtime.loading import LoadOptions
    from genloop.verify import verification

    return verification.verify(source, LoadOptions(**load_args), reference_source).as_json()


def compile_package(source: str, load_args: dict[str, Any], output: str) -> dict[str, Any]:
    """Compile a model ahead of time for its execution provider, into the folder `output`.

    This runs in a worker process. `load_args` holds the arguments for `genloop.load`. Return the
    compiled size, and onnxruntime's session creation time before and after compiling. If the
    provider does not compile graphs, return `{"skipped": reason}`.
    """
    from genloop.runtime.compiling import NothingToCompileError, compile_model
    from genloop.runtime.loading import LoadOptions, fetch_package

    options = LoadOptions(**load_args).checked()
    try:
        provider, before, after = compile_model(source, Path(output), options)
    except NothingToCompileError as reason:
        return {"skipped": str(reason)}
    original = fetch_package(source, options, next(options.devices()))
    return {
        "provider": provider,
        "original": str(original.folder / original.graphs.decoder),
        "session_from_original_s": before,
        "session_from_compiled_s": after,
        "bytes": sum(path.stat().st_size for path in Path(output).rglob("*") if path.is_file()),
    }
