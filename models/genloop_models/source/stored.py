"""Defines the items that `genloop list` shows, such as Hub downloads and ONNX conversions."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from genloop_models.checkpoint.gguf import parts
from genloop_models.files import hub_snapshot_of
from genloop_models.source import gguf_files, hub_cache

Status = Literal[
    "ok", "checkpoint gone", "adapter gone", "package gone", "outdated", "damaged", "unfinished"
]


@dataclass(frozen=True)
class StoredModel:
    """A download, ONNX conversion or rewritten graph on disk, as `genloop list` shows it."""

    name: str  # The name to load it by, such as a Hub id or a folder.
    id: str
    kind: Literal["conversion", "download", "rewrite"]
    precision: str | None
    size: int  # In bytes, with the rewritten graphs that belong to it.
    last_used: float
    path: Path
    status: Status = "ok"
    provider: str | None = None
    adapter: str | None = None
    source: Path | None = None  # The checkpoint, package or snapshot that `name` stands for.


def model_name_of(folder: Path) -> str:
    """Return the name that loads the model in `folder`: a Hub id, an ollama name or the path."""
    if not (snapshot := snapshot_of(folder)):
        return gguf_files.ollama_name(folder) if parts.is_ollama_manifest(folder) else str(folder)
    name = "/".join((repository_of(snapshot), *folder.relative_to(snapshot).parts))
    refs = hub_cache.refs_of(snapshot) if snapshot.exists() else {"main"}
    return name if "main" in refs else f"{name}@{min(refs, default=snapshot.name)}"


def snapshot_of(folder: Path | None) -> Path | None:
    snapshot = hub_snapshot_of(folder) if folder else None
    return snapshot if snapshot and snapshot.parent.parent.name.startswith("models--") else None


def repository_of(snapshot: Path) -> str:
    return snapshot.parent.parent.name.removeprefix("models--").replace("--", "/")


def is_within(path: Path | None, folder: Path) -> bool:
    return path is not None and path.is_relative_to(folder)
