"""Compiles the double with the system's C++ compiler."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

SOURCES = Path(__file__).parent / "src"
FLAGS = ["-std=c++17", "-O0", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden"]


def build(folder: Path, slowdown_percent: int = 0) -> Path:
    """Compile the double under `folder`, once however many processes ask, and return its path."""
    if sys.platform == "win32":
        pytest.skip("the HIP double is written for POSIX systems")
    headers = _find_headers()
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        pytest.skip("the HIP double needs a C++ compiler: install one, or name it in CXX")

    flags = [*FLAGS, f"-DSLOWDOWN_PERCENT={slowdown_percent}"]
    digest = hashlib.sha256(repr([compiler, flags]).encode())
    for path in [*sorted(SOURCES.iterdir()), headers / "onnxruntime_c_api.h"]:
        digest.update(path.read_bytes())
    output = Path(folder).resolve() / digest.hexdigest()[:16]
    output.mkdir(parents=True, exist_ok=True)

    library = output / "libhipgpu.so"
    with FileLock(output / "lock"):
        if not library.exists():
            _compile([compiler, *flags, "-isystem", headers], library)
    return library


def with_runtime(built: Path, folder: Path) -> Path:
    """Link the double into a folder, also under the names of HIP's runtime and hipRTC.

    It is not copied, since onnxruntime would hand one copy's memory to another in the same process.
    """
    (library := folder / built.name).hardlink_to(built)
    for name in ("libamdhip64.so", "libhiprtc.so"):
        (folder / name).symlink_to(library.name)
    return library


def _find_headers() -> Path:
    root = os.environ.get("ORT_INCLUDE_DIR")
    if not root:
        pytest.skip(
            "the HIP double needs onnxruntime's C++ headers (1.24 to 1.27): set ORT_INCLUDE_DIR"
        )
    # Packages nest the headers at different depths.
    header = next(Path(root).rglob("onnxruntime_cxx_api.h"), None)
    if header is None:
        pytest.skip(f"ORT_INCLUDE_DIR is {root}, which has no onnxruntime_cxx_api.h")
    return header.parent


def _compile(command: list[str | Path], library: Path) -> None:
    partial = library.with_suffix(".partial")  # An interrupted build must not look finished.
    result = subprocess.run(
        [*command, SOURCES / "exports.cc", "-o", partial], capture_output=True, text=True
    )
    if result.returncode:
        pytest.fail(f"the HIP double does not compile:\n{result.stderr}", pytrace=False)
    partial.rename(library)
