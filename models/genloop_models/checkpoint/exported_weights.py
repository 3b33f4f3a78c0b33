"""Reads the weights of an exported ONNX model as if they were a checkpoint.

The model must come from the mobius exporter, which keeps the original checkpoint's tensor names.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop_models.checkpoint.safetensors import Checkpoint, Floats, TensorEntry
from genloop_models.errors import ModelError
from genloop_models.graph.file import load_graph

_TRANSPOSED = "_t"  # mobius adds this to the name of a matrix that it stores transposed.
_DTYPES = {
    ir.DataType.BFLOAT16: "BF16",
    ir.DataType.FLOAT16: "F16",
    ir.DataType.FLOAT: "F32",
    ir.DataType.INT32: "I32",
    ir.DataType.INT64: "I64",
}


class OnnxCheckpoint(Checkpoint):
    """A checkpoint whose tensors are the unquantised initializers of an ONNX graph.

    The graph's nodes are ignored.
    """

    def __init__(self, folder: Path, graph_name: str) -> None:
        graph_file = load_graph(folder, graph_name)
        if any(node.op_type == "MatMulNBits" for node in graph_file.model.graph):
            raise ModelError(
                f"{folder / graph_name} is already quantised. Give a float export or the "
                "checkpoint instead: genloop quantises it."
            )
        self.folder = folder
        self.entries = {}
        self._arrays = {}
        for stored, value in graph_file.model.graph.initializers.items():
            tensor = value.const_value
            if tensor is None or tensor.dtype not in _DTYPES:
                continue
            array: NDArray[Any]
            if isinstance(tensor, ir.ExternalTensor):
                path, shape = graph_file.real_paths[str(tensor.location)], tensor.shape.numpy()
                array = np.memmap(path, tensor.dtype.numpy(), "r", tensor.offset or 0, shape)
            else:
                array = tensor.numpy()
            name = stored.removeprefix("model.").removesuffix(_TRANSPOSED)
            self._arrays[name] = array = array.T if stored.endswith(_TRANSPOSED) else array
            self.entries[name] = TensorEntry(stored, folder, _DTYPES[tensor.dtype], array.shape, 0)

    def rows(self, name: str, start: int, stop: int) -> Floats:
        return np.ascontiguousarray(np.atleast_2d(self._arrays[name])[start:stop], np.float32)
