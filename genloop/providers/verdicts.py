"""Stores whether genloop's fused GPU kernels are correct and faster than onnxruntime's.

On an AMD GPU, genloop tests this before it uses the kernels. Each result is a `Verdict`, and is
valid for one model, GPU, driver and build of genloop.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import onnxruntime as ort

import genloop
from genloop.kernels.hip import HipGpu
from genloop.providers.device import Device
from genloop.providers.plugins import plugin_path
from genloop_models.files import cache_dir
from genloop_models.store.fingerprints import (
    code_fingerprint,
    digest,
    file_fingerprint,
    source_fingerprint,
)
from genloop_models.store.records import read_record, write_record

FORMAT_VERSION = 1

Outcome = Literal["quicker", "slower", "wrong", "failed"]


@dataclass(frozen=True)
class Verdict:
    """The result of testing genloop's fused kernels against the provider's kernels.

    The test measures both the accuracy of the logits and the time per token.
    """

    model: str  # Family, precision and size. Reports show this, so it omits the model's name.
    outcome: Outcome
    reason: str = ""  # Why the kernels are wrong, or how they failed.
    error: float | None = None  # The relative error of the logits, against the provider's.
    limit: float | None = None  # The largest error that passes.
    provider_ms: float | None = None  # The provider's time for one token.
    fused_ms: dict[str, float] = field(default_factory=dict)  # The same, by launch settings' name.

    @property
    def is_correct(self) -> bool:
        return self.outcome in ("quicker", "slower")

    @property
    def fastest_settings_name(self) -> str:
        """Return the name of the kernel launch settings with the lowest measured time per token."""
        return min(self.fused_ms, key=self.fused_ms.__getitem__)

    def __str__(self) -> str:
        if not self.is_correct:
            return f"{self.outcome}: {self.reason}"
        fastest = self.fastest_settings_name
        return (
            f"right and {self.outcome}: {self.fused_ms[fastest]:.1f} ms a token with {fastest}, "
            f"against the provider's {self.provider_ms:.1f} ms; logits within "
            f"{self.error:.2g} of the provider's (limit {self.limit:.2g})"
        )

    def as_json(self) -> dict[str, object]:
        return asdict(self) | {"summary": str(self)}


def verdict_path(device: Device, program_digest: str) -> Path:
    """Return the file that caches whether the fused kernels are correct and faster for a model.

    There is one file per model and GPU setup. `program_digest` is a hash of the model's operations.
    Raise KernelError if the GPU kernel compiler is missing, as its version is part of the setup.
    """
    return cache_dir() / "verdicts" / f"{_setup_digest(device)}-{program_digest}.json"


def read_all(device: Device) -> list[Verdict]:
    """Return each model's saved accuracy and speed results for genloop's fused GPU kernels.

    Only the results for this device, driver and build of genloop are included.
    """
    pattern = verdict_path(device, "*")
    return list(filter(None, map(read, sorted(pattern.parent.glob(pattern.name)))))


def read(path: Path) -> Verdict | None:
    """Read the saved result of an accuracy and speed test of genloop's fused GPU kernels.

    Return None if the file is missing, damaged or in another format version.
    """
    return read_record(path, Verdict, FORMAT_VERSION)


def write(path: Path, verdict: Verdict) -> None:
    """Save the result of an accuracy and speed test of genloop's fused GPU kernels.

    A failure to write is ignored, since the only cost is that the next model load tests again.
    """
    with suppress(OSError):
        write_record(path, verdict, FORMAT_VERSION)


def _setup_digest(device: Device) -> str:
    """Return a hash of the GPU model, the driver, the libraries and genloop's code.

    The hash is part of the file name of each cached test result for genloop's fused GPU kernels. A
    driver upgrade, for example, therefore makes genloop test the kernels again.
    """
    gpu = device.make_gpu() if device.make_gpu else None
    assert isinstance(gpu, HipGpu)
    patterns = "kernels/**/*.py", "kernels/source/*", "decoder/**/*.py"
    code = code_fingerprint(), source_fingerprint(Path(genloop.__file__).parent, *patterns)
    libraries = [Path(path) for path in [plugin_path(device.ep_device)] if path]
    build = genloop.__version__, code, file_fingerprint(libraries)
    return digest(
        device.description,
        gpu.settings_by_name,
        gpu.driver_fingerprint,
        gpu.compiler_id,
        ort.__version__,
        build,
    )
