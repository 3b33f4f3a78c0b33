"""Parses an ONNX file without reading the weights that are stored inside it.

Protobuf parses only whole messages, so it would read and copy every weight in the file. This module
walks the file field by field instead, and replaces large tensors with their file offsets.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path

import onnx

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # Fields of ModelProto, GraphProto and TensorProto.
_MAX_INLINE_BYTES = 16 << 10


def read_without_weights(path: Path, location: str) -> onnx.ModelProto:
    """Parse an ONNX file without reading the large weights that are stored inside it.

    In the result, each such weight is an external data reference that points back into this same
    file. `location` is the file name to put in those references, such as "model.onnx".
    """
    model = onnx.ModelProto()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for number, start, body, end in _fields(data, 0, len(data)):
            if number != _GRAPH:
                model.MergeFromString(data[start:end])
                continue
            for inner, field, tensor_body, tensor_end in _fields(data, body, end):
                if inner == _INITIALIZER and tensor_end - tensor_body > _MAX_INLINE_BYTES:
                    tensor = model.graph.initializer.add()
                    _read_tensor(tensor, data, tensor_body, tensor_end, location)
                else:
                    model.graph.MergeFromString(data[field:tensor_end])
    return model


def _read_tensor(
    tensor: onnx.TensorProto, data: mmap.mmap, body_start: int, body_end: int, location: str
) -> None:
    for number, start, body, end in _fields(data, body_start, body_end):
        if number != _RAW_DATA:
            tensor.MergeFromString(data[start:end])
            continue
        for key, value in (("location", location), ("offset", body), ("length", end - body)):
            tensor.external_data.add(key=key, value=str(value))
    if tensor.external_data:
        tensor.data_location = onnx.TensorProto.EXTERNAL


def _fields(data: mmap.mmap, position: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each protobuf field in `data[position:stop]`.

    Each item is the field's number, then the offsets of its start, of its payload and of its end.
    """
    while position < stop:
        tag, body = _varint(data, position)
        match tag & 7:
            case 0:
                end = _varint(data, body)[1]
            case 1 | 5:
                end = body + (8 if tag & 7 == 1 else 4)
            case 2:
                size, body = _varint(data, body)
                end = body + size
            case _:
                raise ValueError(f"byte {position} does not begin a field")
        if end > stop:
            raise ValueError(f"it ends at byte {stop}, inside a field that runs to byte {end}")
        yield tag >> 3, position, body, end
        position = end


def _varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError(f"the number at byte {position} is cut short")
