"""Types for a serialised ONNX graph and for its external weight files."""

import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from genloop_models.errors import ModelError, format_bytes
from genloop_models.files import resolve_package_file
from genloop_models.store.held import HeldFile, HeldFileSet


@dataclass(frozen=True)
class ExternalDataFile:
    """An ONNX graph's external file, which holds weights or an EPContext node's compiled code."""

    name: str  # Relative to the package's folder.
    size: int  # The least size, in bytes, that holds every tensor which the graph reads from it.

    def check(self, folder: Path) -> Path:
        """Return the file's real path. Raises ModelError if it is truncated or outside `folder`."""
        path = resolve_package_file(folder, self.name)
        if (size := path.stat().st_size) < self.size:
            raise ModelError(
                f"{folder / self.name} is truncated: it has {size:,} bytes ({format_bytes(size)}) "
                f"and the graph needs {self.size:,}. Download or copy it again."
            )
        return path


@dataclass(frozen=True)
class SerialisedGraph:
    """A serialised graph, ready for onnxruntime. Its weights stay in their files."""

    name: str
    content: bytes
    data_root: str  # Its external data paths are relative to this folder, and follow no symlink.
    weight_bytes: int
    compiled: bool  # It has EPContext nodes: native code for one provider.
    locations: tuple[str, ...] = ()  # The files that it reads, relative to `data_root`.

    def hold_open(self, files: HeldFileSet) -> "HeldGraph":
        """Return a copy of this ONNX graph that keeps its weight files open.

        The weights then stay readable even if the files are deleted. `files` owns the open handles.
        """
        held = {at: files.hold(Path(self.data_root, at)) for at in self.locations}
        return HeldGraph(**vars(self), files=held)


@dataclass(frozen=True, kw_only=True)
class HeldGraph(SerialisedGraph):
    """An ONNX graph whose weight files are held open.

    A session that is created later gets the same weights, even if the files have been deleted or
    replaced on disk.
    """

    files: Mapping[str, HeldFile]  # By location.

    def map_weights_if_moved(self) -> dict[str, mmap.mmap]:
        """Memory-map the weight files if onnxruntime can no longer load them by path.

        That happens once any of them is deleted or replaced. The maps come from the open handles,
        so they hold the original weights. Returns them by file name, or {} if no file has moved.

        Raises ModelError if a file was modified in place, or if the maps are needed but the graph
        is precompiled (EPContext). Such a graph cannot load from memory.
        """
        for file in self.files.values():
            file.require_unchanged()
        if all(file.is_at_its_path() for file in self.files.values()):
            return {}
        if self.compiled:  # A provider reads its compiled code only by its path.
            raise ModelError(
                f"The files of {self.name} were deleted or replaced after the model was loaded. "
                "Load it again."
            )
        return {location: file.memory_map() for location, file in self.files.items()}

    def map_weights_if_non_ascii(self) -> dict[str, mmap.mmap]:
        """Memory-map the weight files if any of their paths has non-ASCII characters.

        Some execution providers cannot open such paths, but can take the weights from memory.
        Returns the maps by file name, or {} if all paths are ASCII. A precompiled (EPContext) graph
        also gives {}, since providers load its code only by path.
        """
        if self.compiled or all(str(file.path).isascii() for file in self.files.values()):
            return {}
        return {location: file.memory_map() for location, file in self.files.items()}
