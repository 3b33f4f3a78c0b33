"""Edits an exported graph: adds inputs, replaces values, and removes what is left unused."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from genloop_models.graph.builder import Builder
from genloop_models.graph.follow import DTYPES, is_used
from genloop_models.graph.shapes import as_shape
from genloop_models.planning.plan import Feed


class Editor(Builder):
    """A `Builder` on an exported graph, which also keeps track of what each input means.

    A rewrite appends the nodes that it wants and calls `replace`. The nodes that it made useless
    stay in the graph, and the new ones stay out of order, until `tidy` is called.
    """

    def __init__(
        self, model: ir.Model, feeds: Sequence[Feed] = (), prefix: str = "genloop/"
    ) -> None:
        super().__init__(model.graph, prefix)
        self.model = model
        self.graph = model.graph
        self.feeds = list(feeds)
        self.opset = model.opset_imports.get("", 0)

    def constant(self, content: Any, dtype: DTypeLike = np.int64) -> ir.Value:
        """Add a small constant. It is never shared, because `tidy` may remove an earlier one."""
        array = np.asarray(content, dtype)
        return self.initializer(ir.tensor(array, name=self.new_name("constant")))

    def adopt(self, tensor: ir.TensorProtocol, name: str | None, prefix: str) -> ir.Value:
        """Add another graph's constant as an initializer, without copying any weight file.

        `prefix` goes before its name and its file's location. The caller must add that location to
        this graph's `GraphFile.real_paths`.
        """
        name = f"{prefix}{name}"
        if not isinstance(tensor, ir.ExternalTensor):
            return self.initializer(ir.tensor(tensor.numpy(), name=name))
        stored = f"{prefix}{tensor.location}", tensor.offset, tensor.length, tensor.dtype
        return self.initializer(ir.ExternalTensor(*stored, shape=tensor.shape, name=name))

    def _result_type(self, operator: str, inputs: list[ir.Value | None]) -> None:
        """Leave new results untyped for onnxruntime to infer, since their inputs may be untyped."""

    def feed(self, wanted: Feed) -> ir.Value:
        """Return the graph input that `wanted` describes, adding it if the graph has none.

        The feed's name is ignored when looking for an existing input.
        """
        for feed in self.feeds:
            if replace(feed, name=wanted.name) == wanted:
                return next(value for value in self.graph.inputs if value.name == feed.name)
        feed = replace(wanted, name=self.new_name(wanted.role))
        value = ir.val(feed.name, DTYPES[feed.dtype], as_shape(feed.shape))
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
        name, old.name = old.name, self.new_name("replaced")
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
