"""The verdicts of the fused kernels' trials. Each is kept for one model, GPU, driver and build."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, get_args

import onnxruntime as ort

import genloop
from genloop.kernels.hip import HipGpu
from genloop.providers.device import Device
from genloop.providers.plugins import library_of
from genloop_models.files import atomic_path, cache_dir
from genloop_models.store.memos import code_signature, digest, file_signature

FORMAT_VERSION = 1

Outcome = Literal["quicker", "slower", "wrong", "failed"]


@dataclass(frozen=True)
class Verdict:
    model: str  # Its family, precision and size. Reports show this, so it is never a name.
    outcome: Outcome
    reason: str = ""  # Why they are wrong, or how they failed.
    error: float | None = None  # Of their logits, relative to the provider's.
    limit: float | None = None
    provider_ms: float | None = None  # For one token.
    fused_ms: dict[str, float] = field(default_factory=dict)  # Likewise, for each launch shape.

    @property
    def is_right(self) -> bool:
        return self.outcome in ("quicker", "slower")

    @property
    def shape(self) -> str:
        """The name of the quickest launch shape."""
        return min(self.fused_ms, key=self.fused_ms.__getitem__)

    def __str__(self) -> str:
        if not self.is_right:
            return f"{self.outcome}: {self.reason}"
        return (
            f"right and {self.outcome}: {self.fused_ms[self.shape]:.1f} ms a token with "
            f"{self.shape}, against the provider's {self.provider_ms:.1f} ms; logits within "
            f"{self.error:.2g} of the provider's (limit {self.limit:.2g})"
        )

    def as_json(self) -> dict[str, object]:
        return asdict(self) | {"summary": str(self)}


def path_for(device: Device, model: str) -> Path:
    """`model` is a digest of all that tells its kernels and weights from another's.

    Raises KernelError if the device has no compiler.
    """
    return cache_dir() / "verdicts" / f"{_setting(device)}-{model}.json"


def all_for(device: Device) -> list[Verdict]:
    """Those that hold for this device, with today's driver and build."""
    pattern = path_for(device, "*")
    return list(filter(None, map(read, sorted(pattern.parent.glob(pattern.name)))))


def read(path: Path) -> Verdict | None:
    """None if the file is missing, damaged or of another version. The trial is then repeated."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        stored = json.loads(path.read_text("utf-8"))
        if stored.pop("format_version") == FORMAT_VERSION:
            verdict = Verdict(**stored)
            str(verdict)  # This fails unless it has the figures that its outcome needs.
            return verdict if verdict.outcome in get_args(Outcome) else None
    return None


def write(path: Path, verdict: Verdict) -> None:
    with suppress(OSError), atomic_path(path) as scratch:
        stored = {"format_version": FORMAT_VERSION, **asdict(verdict)}
        scratch.write_text(json.dumps(stored, indent=2) + "\n", "utf-8")


def _setting(device: Device) -> str:
    gpu = device.make_gpu() if device.make_gpu else None
    assert isinstance(gpu, HipGpu)
    package = Path(genloop.__file__).parent
    sources = [*package.glob("kernels/*.py"), *package.glob("kernels/source/*")]
    sources += package.glob("decoder/**/*.py")
    libraries = [Path(path) for path in [library_of(device.ep_device)] if path]
    build = genloop.__version__, code_signature(), file_signature([*sorted(sources), *libraries])
    return digest(device.description, gpu.shapes, gpu.driver, gpu.compiler, ort.__version__, build)
