"""The files that hold a graph's weights, and a graph ready to be given to onnxruntime."""

from dataclasses import dataclass
from pathlib import Path

from genloop_models.errors import ModelError, format_bytes
from genloop_models.files import package_file


@dataclass(frozen=True)
class DataFile:
    name: str  # Relative to the package's folder.
    size: int  # The least that holds every tensor in it.

    def check(self, folder: Path) -> Path:
        """Its real path, once it is known to be the package's own and whole."""
        path = package_file(folder, self.name)
        if (size := path.stat().st_size) < self.size:
            raise ModelError(
                f"{folder / self.name} is truncated: it has {size:,} bytes ({format_bytes(size)}) "
                f"and the graph needs {self.size:,}. Download or copy it again."
            )
        return path


@dataclass(frozen=True)
class GraphBytes:
    """A serialised graph. Its tensors' locations are real paths, relative to `data_root`."""

    name: str
    content: bytes
    data_root: str
    weight_bytes: int
    compiled: bool  # It has EPContext nodes: native code for one provider.
