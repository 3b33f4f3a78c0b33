"""Edits an exported graph: adds inputs, replaces values, and removes what is left unused."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from genloop_models.graph.builder import GraphBuilder
from genloop_models.graph.patterns import DTYPES, is_used
from genloop_models.graph.shapes import as_shape
from genloop_models.planning.plan import Feed


class Editor(GraphBuilder):
    """Adds and replaces nodes and inputs in an existing ONNX graph.

    Edits can add or remove graph inputs, so `feeds` keeps a current description of each input.

    A rewrite appends new nodes and calls `replace`. Until `sort_and_prune` is called, the replaced
    nodes stay in the graph and the new nodes are not in topological order.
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
        """Add a small constant as a new initializer, even if an equal one was added before."""
        # Reusing an earlier constant would be unsafe, since `sort_and_prune` may have removed it.
        array = np.asarray(content, dtype)
        return self.initializer(ir.tensor(array, name=self.new_name("constant")))

    def import_constant(self, tensor: ir.TensorProtocol, name: str | None, prefix: str) -> ir.Value:
        """Add another graph's constant to this graph, as an initializer named `prefix + name`.

        If the constant is in an external data file, its bytes stay there. The file's name gets the
        prefix too: with the prefix "embed/", "model.data" becomes "embed/model.data". The caller
        must map that name to the real file, in `GraphFile.real_paths`.
        """
        name = f"{prefix}{name}"
        if not isinstance(tensor, ir.ExternalTensor):
            return self.initializer(ir.tensor(tensor.numpy(), name=name))
        # Two graphs may use one name for different files. `GraphFile.real_paths` resolves aliases.
        stored = f"{prefix}{tensor.location}", tensor.offset, tensor.length, tensor.dtype
        return self.initializer(ir.ExternalTensor(*stored, shape=tensor.shape, name=name))

    # `GraphBuilder` copies the type from an input, but an exported graph's values may be untyped.
    def _result_type(self, operator: str, inputs: list[ir.Value | None]) -> None:
        """Override the base class to leave new outputs untyped, for onnxruntime to infer."""

    def get_or_add_input(self, wanted: Feed) -> ir.Value:
        """Return the graph input that `wanted` describes, adding the input if it is missing.

        Inputs are matched by role (such as "position_ids"), type, shape and other settings. The
        name is ignored.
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
        """Replace every use of the value `old` with `new`, including any use as a graph output.

        `new` takes the name and declared shape of `old`, and its type too if `new` has none.
        """
        for node, position in list(old.uses()):
            if node is not new.producer():
                node.replace_input_with(position, new)
        for position, output in enumerate(self.graph.outputs):
            if output is old:
                self.graph.outputs[position] = new
        name, old.name = old.name, self.new_name("replaced")
        new.name, new.type, new.shape = name, new.type or old.type, old.shape

    def sort_and_prune(self) -> None:
        """Sort the nodes topologically, and remove unused nodes, inputs and initializers."""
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
