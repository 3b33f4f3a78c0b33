"""Runs onnxruntime-genai's model builder, for architectures that genloop cannot convert itself.

The builder is an optional dependency.
"""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from genloop_models import files
from genloop_models.checkpoint.safetensors import Checkpoint
from genloop_models.convert.recipe import Recipe
from genloop_models.convert.staging import companion_files
from genloop_models.errors import ModelError

_MODULES = ("onnxruntime_genai", "torch", "transformers")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1", "PYTHONIOENCODING": "utf-8"}


def is_installed() -> bool:
    return all(find_spec(module) for module in _MODULES)


def write_package(source: Path, output: Path, recipe: Recipe) -> None:
    """Convert the checkpoint in `source` with onnxruntime-genai's model builder.

    The builder runs in a subprocess, so that its memory is freed afterwards. `recipe` supplies the
    precision and the float type.
    """
    Checkpoint(source)  # This requires valid safetensors, so that the builder unpickles nothing.
    companions = {n: files.resolve_package_file(source, n) for n in companion_files(source)}
    # The builder takes the type of its activations from the provider that it is told of.
    provider = "cpu" if recipe.dtype == "float32" else "cuda"
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        command += ["-i", str(source.absolute()), "-o", str(output), "-c", scratch]
        command += ["-p", recipe.precision, "-e", provider]
        command += ["--extra_options", "hf_remote=false", "hf_token=false"]
        result = subprocess.run(
            command,
            cwd=scratch,
            env=os.environ | _OFFLINE,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    if result.returncode or not (output / "genai_config.json").is_file():
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        if f"[Errno {errno.ENOSPC}]" in lines[-1]:
            raise OSError(errno.ENOSPC, lines[-1])
        needs_code = "trust_remote_code" in lines[-1]
        cause = "it needs code of its own, which genloop never runs" if needs_code else lines[-1]
        raise ModelError(
            f"onnxruntime-genai's model builder could not convert {source}: {cause.rstrip('.')}. "
            "Use a ready-made ONNX export of this model."
        )
    for name, path in companions.items():
        if not (output / name).exists():
            (output / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, output / name)
