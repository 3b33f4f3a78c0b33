"""Adding nodes and inputs to a graph, and tidying it afterwards."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from genloop_models.graph.follow import DTYPES, is_used
from genloop_models.planning.plan import Feed


class Editor:
    def __init__(
        self, model: ir.Model, feeds: Sequence[Feed] = (), prefix: str = "genloop/"
    ) -> None:
        self._prefix = prefix  # Of every name that it makes up.
        self.model, self.graph = model, model.graph
        self.feeds = list(feeds)
        self.opset = model.opset_imports.get("", 0)
        self._serial = count()

    def node(
        self, operator: str, *inputs: ir.Value | None, outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        domain, _, op_type = operator.rpartition(".")
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        name = self.name(op_type)
        node = ir.node(op_type, inputs, attributes, domain=domain, num_outputs=outputs, name=name)
        for index, output in enumerate(node.outputs):
            output.name = f"{name}:{index}"
        self.graph.append(node)
        return node

    def op(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(operator, *inputs, **attributes).outputs[0]

    def name(self, hint: str) -> str:
        return f"{self._prefix}{hint}_{next(self._serial)}"

    def constant(self, values: Any, dtype: str = "int64") -> ir.Value:
        array = np.asarray(values).astype(DTYPES[dtype].numpy())
        return self.initializer(ir.tensor(array, name=self.name("constant")))

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.val(tensor.name, tensor.dtype, list(tensor.shape.numpy()), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def reshape(self, value: ir.Value | None, *shape: int) -> ir.Value:
        return self.op("Reshape", value, self.constant(shape))

    def feed(self, wanted: Feed) -> ir.Value:
        """The input that the runtime fills as described, added if the graph lacks it."""
        for feed in self.feeds:
            if replace(feed, name=wanted.name) == wanted:
                return next(value for value in self.graph.inputs if value.name == feed.name)
        feed = replace(wanted, name=self.name(wanted.role))
        value = ir.val(feed.name, DTYPES[feed.dtype], [None if d < 0 else d for d in feed.shape])
        self.graph.inputs.append(value)
        self.feeds.append(feed)
        return value

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let `new` take over the uses, the name and the declared type of `old`."""
        for node, position in list(old.uses()):
            if node is not new.producer():
                node.replace_input_with(position, new)
        for position, output in enumerate(self.graph.outputs):
            if output is old:
                self.graph.outputs[position] = new
        name, old.name = old.name, self.name("replaced")
        new.name, new.type, new.shape = name, new.type or old.type, old.shape

    def tidy(self) -> None:
        """Put the nodes in order, and drop what no output depends on."""
        self.graph.sort()
        for node in reversed(list(self.graph)):
            if not any(is_used(output) for output in node.outputs):
                self.graph.remove(node, safe=True)
        for value in [value for value in self.graph.inputs if not is_used(value)]:
            self.graph.inputs.remove(value)
        for name in [n for n, value in self.graph.initializers.items() if not is_used(value)]:
            del self.graph.initializers[name]
        names = {value.name for value in self.graph.inputs}
        self.feeds = [feed for feed in self.feeds if feed.name in names]
