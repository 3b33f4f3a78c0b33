"""Loads an ONNX graph for editing, and serialises it again with its weights left on disk."""

import errno
import math
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from genloop_models.errors import ModelError
from genloop_models.files import resolve_package_file, safe_join
from genloop_models.graph.wire import read_without_weights
from genloop_models.package.weights import ExternalDataFile, SerialisedGraph

# Exporters may store small constants, such as shapes and window sizes, in the weight file.
# Tensors up to this size are read into the graph, because pattern matching needs their values.
_CONSTANT_BYTES = 64


@dataclass(frozen=True)
class GraphFile:
    """An ONNX graph that is loaded for editing. Its weights stay on disk."""

    name: str  # Relative to the model's folder.
    model: ir.Model
    data_files: tuple[ExternalDataFile, ...]
    # The file behind each `location` that a tensor names. Empty if loaded without its weights.
    real_paths: dict[str, Path]

    def serialise(self) -> SerialisedGraph:
        # onnxruntime takes one folder for a graph's data, and refuses links that lead out of it.
        proto = ir.to_proto(self.model)
        contents = _list_contents(proto)
        external = list(_external_tensors(contents))
        binaries = list(_context_binaries(contents))
        parents = [path.parent for path in self.real_paths.values()]
        if len(drives := sorted({path.drive.upper() for path in parents})) > 1:
            raise OSError(
                errno.EXDEV,
                f"onnxruntime needs a graph's weights on one drive, not on {' and '.join(drives)}",
            )
        root = Path(os.path.commonpath(parents)) if parents else Path()

        def relative(location: str) -> str:
            path = self.real_paths.get(location)
            return path.relative_to(root).as_posix() if path else location

        for tensor in external:
            for entry in tensor.external_data:
                if entry.key == "location":
                    entry.value = relative(entry.value)
        for attribute in binaries:
            attribute.s = relative(attribute.s.decode()).encode()
        weight_bytes = sum(_nbytes(tensor) for tensor in external)
        compiled = any(node.op_type == "EPContext" for node in contents.nodes)
        content = proto.SerializeToString()
        locations = tuple(sorted(set(map(relative, self.real_paths))))
        return SerialisedGraph(self.name, content, str(root), weight_bytes, compiled, locations)


def data_files(folder: Path, name: str) -> list[ExternalDataFile]:
    """Return the weight files that a graph refers to. They need not exist yet."""
    return list(_parse_graph(folder, name)[1].values())


def load_graph(folder: Path, name: str, require_weights: bool = True) -> GraphFile:
    """Load the ONNX file `name`. If `require_weights` is false, its weight files need not exist."""
    proto, files = _parse_graph(folder, name)
    try:
        paths = {
            location: file.check(folder)
            for location, file in files.items()
            if require_weights or safe_join(folder, file.name).exists()
        }
        for tensor in list(_external_tensors(_list_contents(proto))):
            _inline_if_tiny(tensor, paths)
        model = ir.from_proto(proto)
    except (ValueError, TypeError, KeyError, ir.serde.SerdeError) as cause:
        raise _damaged_error(folder / name, cause) from None
    return GraphFile(name, model, tuple(files.values()), paths if require_weights else {})


def _parse_graph(folder: Path, name: str) -> tuple[onnx.ModelProto, dict[str, ExternalDataFile]]:
    """Parse the ONNX file `name`, without reading the weights.

    Return the model, and a dict that maps each ONNX `location` string to its external data file.
    """
    try:
        proto = read_without_weights(resolve_package_file(folder, name), posixpath.basename(name))
        sizes = _required_file_sizes(proto)
    except (ValueError, TypeError, KeyError, DecodeError) as cause:
        raise _damaged_error(folder / name, cause) from None
    if not proto.graph.output or not proto.opset_import:
        raise _damaged_error(folder / name, "it has no outputs or no operator set")
    parent = posixpath.dirname(name)
    files = {at: ExternalDataFile(posixpath.join(parent, at), size) for at, size in sizes.items()}
    return proto, files


def _damaged_error(path: Path, cause: object) -> ModelError:
    return ModelError(
        f"{path} is truncated or is not an ONNX graph: {cause}. Download or export it again."
    )


def _required_file_sizes(proto: onnx.ModelProto) -> dict[str, int]:
    contents = _list_contents(proto)
    sizes = {attribute.s.decode(): 0 for attribute in _context_binaries(contents)}
    for tensor in _external_tensors(contents):
        location, offset = _location_and_offset(tensor)
        sizes[location] = max(sizes.get(location, 0), offset + _nbytes(tensor))
    return sizes


def _location_and_offset(tensor: onnx.TensorProto) -> tuple[str, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    if len(entries) < len(tensor.external_data):
        raise ValueError(f"the tensor {tensor.name!r} has two locations")
    return entries["location"], int(entries.get("offset") or 0)


def _nbytes(tensor: onnx.TensorProto) -> int:
    return -(-math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth // 8)


def _inline_if_tiny(tensor: onnx.TensorProto, paths: dict[str, Path]) -> None:
    location, offset = _location_and_offset(tensor)
    if _nbytes(tensor) <= _CONSTANT_BYTES and location in paths:
        with paths[location].open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(_nbytes(tensor))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


@dataclass(frozen=True)
class _Contents:
    """All graphs, nodes and attributes of an ONNX model, including its subgraphs and functions."""

    graphs: list[onnx.GraphProto]
    nodes: list[onnx.NodeProto]
    attributes: list[onnx.AttributeProto]


def _list_contents(proto: onnx.ModelProto) -> _Contents:
    graphs = [proto.graph]
    nodes = [*proto.graph.node, *(node for function in proto.functions for node in function.node)]
    attributes = [a for function in proto.functions for a in function.attribute_proto]
    attributes += [attribute for node in nodes for attribute in node.attribute]
    for attribute in attributes:  # The list grows as subgraphs are found, so the loop reaches all.
        for graph in (*([attribute.g] if attribute.HasField("g") else []), *attribute.graphs):
            graphs.append(graph)
            nodes += graph.node
            attributes += [inner for node in graph.node for inner in node.attribute]
    return _Contents(graphs, nodes, attributes)


def _external_tensors(contents: _Contents) -> Iterator[onnx.TensorProto]:
    """Yield every tensor with external data, including those in attributes and subgraphs.

    The loader checks that these tensors' files lie inside the model's folder. A tensor missed here
    would escape that check, and let an untrusted model read any file.
    """
    graphs, attributes = contents.graphs, contents.attributes
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    sparse += [a.sparse_tensor for a in attributes if a.HasField("sparse_tensor")]
    sparse += [tensor for a in attributes for tensor in a.sparse_tensors]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [a.t for a in attributes if a.HasField("t")]
    tensors += [tensor for a in attributes for tensor in a.tensors]
    tensors += [part for tensor in sparse for part in (tensor.values, tensor.indices)]
    return (tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL)


def _context_binaries(contents: _Contents) -> Iterator[onnx.AttributeProto]:
    """Yield each EPContext attribute that holds the file name of a provider's compiled code."""
    for node in (node for node in contents.nodes if node.op_type == "EPContext"):
        attributes = {attribute.name: attribute for attribute in node.attribute}
        binary, mode = attributes.get("ep_cache_context"), attributes.get("embed_mode")
        if binary and binary.s and mode and mode.i == 0:
            yield binary
