"""Running a report's parts in turn. One that fails or crashes is recorded, and the rest go on."""

import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from genloop.bench.job import Job
from genloop.bench.records import Record
from genloop.bench.sweep import Arm, ReadyArm, Shape, Sweep, make_ready
from genloop.processes.calls import WorkerProcesses
from genloop.report import checks
from genloop.report.diagnosis import diagnose
from genloop_models.errors import GenloopError, GenloopWarning

NAMES = ("doctor", "load", "verify", "compile", "reload", "text", "other kernels", "images")
_PICTURE_SIZE = (896, 672)


@dataclass
class Part:
    # A report that was killed keeps the first two.
    status: Literal["not run", "unfinished", "passed", "failed", "skipped"] = "not run"
    reason: str | None = None  # Why it failed or was skipped.
    seconds: float | None = None
    result: dict[str, Any] | None = None
    records: list[Record] = field(default_factory=list)  # A sweep's, as `bench` writes them.
    warnings: list[str] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)  # The end of what each process printed.


class _SkippedError(Exception):
    """The part does not apply to this model or provider."""


@dataclass(frozen=True)
class Request:
    job: Job  # The model, its load arguments, the runs, and any picture of the user's.
    model_label: str
    shapes: Sequence[Shape]
    rounds: int
    timeout: float


class PartRunner:
    def __init__(
        self,
        request: Request,
        say: Callable[[str], None],
        on_change: Callable[[dict[str, Part]], None],
    ) -> None:
        self._request, self._say, self._on_change = request, say, on_change
        self._job = request.job
        self._parts = {name: Part() for name in NAMES}
        self._warned: set[str] = set()
        self._ready: ReadyArm | None = None

    def run(self) -> dict[str, Part]:
        with tempfile.TemporaryDirectory(prefix="genloop-", ignore_cleanup_errors=True) as folder:
            compiled, picture = str(Path(folder, "compiled")), Path(folder, "picture.png")
            self._run("doctor", self._doctor)
            self._run("load", self._load)
            self._run("verify", self._verify, self._job.source, self._job.load, None)
            self._run("compile", self._compile, compiled)
            self._run("reload", self._reload, compiled)
            self._run("text", self._text)
            self._run("other kernels", self._other_kernels)
            self._run("images", self._images, picture)
        return self._parts

    def _run(self, name: str, work: Callable[..., None], *arguments: Any) -> None:
        part, started = self._parts[name], time.perf_counter()
        self._say(f"Part {NAMES.index(name) + 1} of {len(NAMES)}: {name}")
        part.status = "unfinished"
        self._on_change(self._parts)
        workers = WorkerProcesses(part.logs.append, self._request.timeout, self._warned)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", GenloopWarning)
            try:
                work(part, workers, *arguments)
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
        self._say(f"  {part.status.capitalize()}. {part.reason or ''}".rstrip())
        self._on_change(self._parts)

    def _doctor(self, part: Part, workers: WorkerProcesses) -> None:
        library = self._job.load.get("ep_library")
        part.result = facts = workers.call(diagnose, [library] if library else [])
        if facts["problems"]:
            raise GenloopError(" ".join(facts["problems"]))

    def _load(self, part: Part, workers: WorkerProcesses) -> None:
        self._ready = make_ready(self._arm(image=None), workers)
        setup = self._ready.setup
        part.result = setup.identity | {"context_length": setup.context_length}

    def _verify(
        self,
        part: Part,
        workers: WorkerProcesses,
        source: str,
        load: dict[str, Any],
        original: str | None,
    ) -> None:
        part.result = found = workers.call(checks.verify, source, load, original)
        if failed := [path for path, check in found["checks"].items() if not check["passes"]]:
            raise GenloopError(f"These paths failed: {', '.join(failed)}.")

    def _compile(self, part: Part, workers: WorkerProcesses, output: str) -> None:
        found = workers.call(checks.compile_package, self._job.source, self._job.load, output)
        if "skipped" in found:
            raise _SkippedError(found["skipped"])
        part.result = found

    def _reload(self, part: Part, workers: WorkerProcesses, compiled: str) -> None:
        """New processes load the compiled package, and check its logits against its original's."""
        made = self._parts["compile"].result
        if not made:
            raise _SkippedError("Nothing was compiled.")
        load = self._job.load_once_converted()
        load["provider"] = made["provider"]
        job = replace(self._job, source=compiled, load=load, image=None)
        seconds = make_ready(Arm("compiled", job, ""), workers).setup.identity["first_load_s"]
        try:
            self._verify(part, workers, compiled, load, made["original"])
        finally:
            part.result = (part.result or {}) | {"load_s": seconds}

    def _text(self, part: Part, workers: WorkerProcesses) -> None:
        self._sweep(part, workers, self._ready or make_ready(self._arm(image=None), workers))

    def _other_kernels(self, part: Part, workers: WorkerProcesses) -> None:
        """The text sweep again, on whichever kernels their trial did not choose."""
        verified = self._parts["verify"].result or {}
        if not (verdict := verified.get("verdict")):
            raise _SkippedError("No trial chose between the provider's kernels and the fused ones.")
        if verdict["outcome"] not in ("quicker", "slower"):
            raise GenloopError(f"The fused kernels' verdict is {verdict['summary']}.")
        part.result = choice = {"fused_decode": not verified["fused_decode"]}
        job = replace(self._job, load=self._job.load | choice, image=None)
        name = "genloop, fused" if choice["fused_decode"] else "genloop, unfused"
        self._sweep(part, workers, make_ready(Arm(name, job, self._request.model_label), workers))

    def _images(self, part: Part, workers: WorkerProcesses, picture: Path) -> None:
        if self._ready and not self._ready.setup.has_vision:
            raise _SkippedError("The model has no vision encoder.")
        if not find_spec("PIL"):
            raise _SkippedError("Images need `pip install pillow`, which is the `images` extra.")
        image = self._job.image or _drawn(picture)
        self._sweep(part, workers, make_ready(self._arm(image), workers))

    def _sweep(self, part: Part, workers: WorkerProcesses, ready: ReadyArm) -> None:
        """The same lengths are asked of every model, so those that do not fit are left out."""
        shapes = []
        for shape in self._request.shapes:
            if reason := ready.why_too_long(shape):
                part.warnings.append(f"A row is left out: {reason}")
            else:
                shapes.append(shape)
        if not shapes:
            raise GenloopError("No length fits the model's context. Shorten -l or -g.")
        sweep = Sweep([ready], shapes, self._request.rounds, "mean", workers, self._say_indented)
        for row in sweep.rows():
            part.records += row
            self._on_change(self._parts)
        if errors := [record["error"] for record in part.records if record["error"]]:
            raise GenloopError(f"{len(errors)} of {len(shapes)} rows failed. {errors[0]}")

    def _arm(self, image: str | None) -> Arm:
        return Arm("genloop", replace(self._job, image=image), self._request.model_label)

    def _say_indented(self, line: str) -> None:
        self._say(f"  {line}")


def _drawn(path: Path) -> str:
    """An encoder's time depends on a picture's size, and not on what it shows."""
    from PIL import Image

    Image.radial_gradient("L").resize(_PICTURE_SIZE).convert("RGB").save(path)
    return str(path)
