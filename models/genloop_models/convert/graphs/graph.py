"""The base class that builds each ONNX graph of a converted model."""

from collections.abc import Sequence

import onnx_ir as ir
from numpy.typing import DTypeLike

from genloop_models.convert.weights import Region
from genloop_models.graph.builder import GraphBuilder, Value, tensor_type

FORMAT_VERSION = "1"
WEIGHT_FILE = "model.onnx.data"
BATCH, TOKENS = "batch", "sequence_len"

_OPSETS = {"": 24, "com.microsoft": 1}
_IR_VERSION = 11

SymbolicShape = Sequence[int | str]


class NewGraphBuilder(GraphBuilder):
    """Builds one ONNX model from scratch, with its weights in an external file."""

    def __init__(self, name: str) -> None:
        super().__init__(ir.Graph([], [], nodes=[], opset_imports=dict(_OPSETS), name=name))
        self.scope = name
        self.metadata: dict[str, str] = {}

    def input(self, name: str, dtype: DTypeLike, shape: SymbolicShape) -> Value:
        value = Value(name=name, type=tensor_type(dtype), shape=ir.Shape(shape))
        self._graph.inputs.append(value)
        return value

    def output(self, name: str, value: Value, shape: SymbolicShape, first: bool = False) -> None:
        value.name, value.shape = name, ir.Shape(shape)
        self._graph.outputs.insert(0 if first else len(self._graph.outputs), value)

    def weight(self, name: str, region: Region, shape: Sequence[int]) -> Value:
        """Return the initializer `name`, adding it if new. `region` locates its bytes on disk."""
        if name in self._graph.initializers:
            return self._graph.initializers[name]
        dtype = ir.DataType.from_numpy(region.dtype)
        tensor = ir.ExternalTensor(
            WEIGHT_FILE, region.offset, region.nbytes, dtype, shape=ir.Shape(shape), name=name
        )
        return self.initializer(tensor)

    def to_model(self) -> ir.Model:
        return ir.Model(
            self._graph,
            ir_version=_IR_VERSION,
            producer_name="genloop",
            metadata_props={"genloop.format": FORMAT_VERSION, **self.metadata},
        )
