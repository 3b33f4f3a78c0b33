"""The files that hold a graph's weights, and a graph ready to be given to onnxruntime."""

from dataclasses import dataclass
from pathlib import Path

from genloop_models.errors import ModelError, format_bytes
from genloop_models.files import package_file


@dataclass(frozen=True)
class DataFile:
    """A file from which a graph reads weights or compiled code."""

    name: str  # Relative to the package's folder.
    size: int  # The least size, in bytes, that holds every tensor which the graph reads from it.

    def check(self, folder: Path) -> Path:
        """Return its real path. Raises ModelError if it is truncated or outside the package."""
        path = package_file(folder, self.name)
        if (size := path.stat().st_size) < self.size:
            raise ModelError(
                f"{folder / self.name} is truncated: it has {size:,} bytes ({format_bytes(size)}) "
                f"and the graph needs {self.size:,}. Download or copy it again."
            )
        return path


@dataclass(frozen=True)
class GraphBytes:
    """A serialised graph, ready for onnxruntime. Its weights stay in their files."""

    name: str
    content: bytes
    data_root: str  # The folder to which its tensors' locations are relative. They have no links.
    weight_bytes: int
    compiled: bool  # It has EPContext nodes: native code for one provider.
