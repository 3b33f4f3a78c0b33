"""Loads a graph, and replaces the operators and types that the provider lacks.

The replacements compute the same results, and apply even when other rewrites are turned off. For
example, they let `genloop verify` get reference results by running a GPU model on the CPU.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from genloop_models.families.architecture import MoEConfig
from genloop_models.graph.builder import GraphBuilder, Value
from genloop_models.graph.file import GraphFile, load_graph
from genloop_models.graph.layers import ExpertMatmul, grouped_experts, norm_heads
from genloop_models.graph.patterns import (
    GQA,
    GQA_NORM_WEIGHTS,
    MATMUL_NBITS,
    MOE_OPERATORS,
    attribute,
    dims,
    input_of,
    last_dim,
    operator,
)
from genloop_models.planning.prepared import PlanOptions
from genloop_models.planning.rewrite.editor import Editor
from genloop_models.planning.rewrite.providers.recurrent import rewrite_recurrent_nodes

_BFLOAT16, _FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT
_PLAIN_GEGLU = {"activation_type": "geglu", "swiglu_fusion": 2, "normalize_routing_weights": 1}
_SIZE_ATTRIBUTES = {"k", "expert_weight_bits", "block_size"}
# Where each projection's weights, and their scales if they have any, are among the inputs.
_PROJECTIONS = {"MoE": ((2,), (4,)), "QMoE": ((2, 3), (5, 6))}


def load_for_provider(
    folder: Path, graph_name: str, options: PlanOptions, has_weights: bool
) -> tuple[GraphFile, bool]:
    """Load a graph, and replace the operators and types that the provider lacks.

    If `has_weights` is false, the weight files need not exist. Return the graph, and whether the
    graph was converted from bfloat16 to float32.
    """
    graph_file, capabilities = load_graph(folder, graph_name, has_weights), options.capabilities
    if capabilities.expert_kernel == "grouped":
        _decompose_experts(graph_file.model)
    _unfuse_qk_norms(graph_file.model)
    rewrite_recurrent_nodes(graph_file.model, capabilities.fused_gates)
    if not options.rounds_activations:
        for node in graph_file.model.graph.all_nodes():
            node.attributes.pop("accuracy_level", None)
    return graph_file, capabilities.widens_bfloat16 and _upcast_bfloat16(graph_file.model)


def _decompose_experts(model: ir.Model) -> None:
    """Replace each MoE or QMoE node that has GeGLU experts with a subgraph of plain matmuls.

    The matmuls read the node's existing weights. A node with extras, such as biases, is left alone.
    """
    nodes = [node for node in model.graph if _is_plain_geglu(node)]
    builder = GraphBuilder(model.graph, "genloop/experts/")
    for node in nodes:
        x, scores = node.inputs[:2]
        gate_up, down = (
            [value for position in positions if (value := node.inputs[position])]
            for positions in _PROJECTIONS[node.op_type]
        )
        assert x is not None and scores is not None
        x.type = scores.type = gate_up[-1].type
        count, both, *_ = dims(gate_up[0]) or ()
        mixed = grouped_experts(
            builder,
            builder.op("Reshape", x, [-1, (dims(down[0]) or ())[1]]),
            scores,
            MoEConfig(count, attribute(node, "k", 1), both // 2),
            "gelu_tanh",
            _expert_matmul(builder, node, gate_up),
            _expert_matmul(builder, node, down),
        )
        node.outputs[0].replace_all_uses_with(builder.op("Reshape", mixed, builder.shape(x)))
    if nodes:
        Editor(model).sort_and_prune()


def _is_plain_geglu(node: ir.Node) -> bool:
    if operator(node) not in MOE_OPERATORS or node.outputs[0].is_graph_output():
        return False
    expected = _PLAIN_GEGLU | ({"weights_prepacked": 0} if node.op_type == "QMoE" else {})
    settings = {name: attribute(node, name) for name in node.attributes.keys() - _SIZE_ATTRIBUTES}
    given = {index: value for index, value in enumerate(node.inputs) if value and index > 1}
    return (
        settings == expected
        and given.keys() == {position for pair in _PROJECTIONS[node.op_type] for position in pair}
        and all(isinstance(value.const_value, ir.ExternalTensor) for value in given.values())
        and all(len(dims(value) or ()) == 3 for value in given.values())
        and (node.op_type == "MoE" or attribute(node, "block_size", 0) > 0)
    )


def _expert_matmul(builder: GraphBuilder, node: ir.Node, weights: list[Value]) -> ExpertMatmul:
    _, outputs, columns = dims(weights[0]) or ()
    bits, block = attribute(node, "expert_weight_bits", 4), attribute(node, "block_size")

    def expert_weight(stacked: Value, expert: int, *shape: int) -> Value:
        tensor, name = stacked.const_value, f"{stacked.name}.{expert}"
        assert isinstance(tensor, ir.ExternalTensor)
        size = tensor.nbytes // tensor.shape.numpy()[0]
        stored = tensor.location, (tensor.offset or 0) + expert * size, size, tensor.dtype
        return builder.initializer(ir.ExternalTensor(*stored, shape=ir.Shape(shape), name=name))

    def in_floats(rows: Value, expert: int) -> Value:
        weight = expert_weight(weights[0], expert, outputs, columns)
        return builder.op("Gemm", rows, weight, transB=1)

    def quantised(rows: Value, expert: int) -> Value:
        inputs = columns * 8 // bits
        codes = expert_weight(weights[0], expert, outputs, inputs // block, block * bits // 8)
        scales = expert_weight(weights[1], expert, outputs, inputs // block)
        sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": block}
        return builder.op(MATMUL_NBITS, rows, codes, scales, **sizes)

    return quantised if node.op_type == "QMoE" else in_floats


def _unfuse_qk_norms(model: ir.Model) -> None:
    """Move the Q and K norms out of each GroupQueryAttention node into separate nodes.

    Only some providers can run those norms inside GroupQueryAttention.
    """
    nodes = [n for n in model.graph if operator(n) == GQA and input_of(n, GQA_NORM_WEIGHTS[0])]
    editor = Editor(model, prefix="genloop/head_norms/")
    for node in nodes:
        parts = node.inputs[:2]
        weights = [input_of(node, position) for position in GQA_NORM_WEIGHTS]
        size = last_dim(weights[0])
        if None in (*parts, *weights) or size <= 0 or any(node.inputs[GQA_NORM_WEIGHTS[1] + 1 :]):
            continue
        epsilon = attribute(node, "qk_norm_epsilon", 1e-6)
        for position, count in enumerate(("num_heads", "kv_num_heads")):
            x, weight = parts[position], weights[position]
            assert x is not None and weight is not None
            normed = norm_heads(editor, x, weight, attribute(node, count), size, epsilon)
            normed.type, normed.shape = x.type, x.shape
            node.replace_input_with(position, normed)
        node.attributes.pop("qk_norm_epsilon", None)
        node.resize_inputs(GQA_NORM_WEIGHTS[0])
    if nodes:
        editor.sort_and_prune()


def _upcast_bfloat16(model: ir.Model) -> bool:
    """Make the graph compute in float32 in place of bfloat16, and return whether it changed."""
    graph = model.graph
    nodes = [*graph.all_nodes(), *(n for f in model.functions.values() for n in f.all_nodes())]
    values = [*graph.inputs, *(output for node in nodes for output in node.outputs)]
    weights = [value for value in graph.initializers.values() if value.dtype == _BFLOAT16]
    if not weights and all(value.dtype != _BFLOAT16 for value in values):
        return False
    for value in values:
        if value.dtype == _BFLOAT16:
            value.type = ir.TensorType(_FLOAT)
    for node in nodes:
        if node.op_type == "Cast" and attribute(node, "to") == _BFLOAT16:
            node.attributes["to"] = ir.AttrInt64("to", int(_FLOAT))
        if getattr(tensor := attribute(node, "value"), "dtype", None) == _BFLOAT16:
            node.attributes["value"] = ir.AttrTensor("value", _to_float32(tensor))
    editor = Editor(model, prefix="genloop/wide/")
    for weight in weights:
        assert weight.const_value is not None
        if isinstance(weight.const_value, ir.ExternalTensor):
            # onnxruntime folds this Cast once, as it loads the graph.
            uses, wide = weight.uses(), editor.op("Cast", weight, to=int(_FLOAT))
            wide.type, wide.shape = ir.TensorType(_FLOAT), weight.const_value.shape
            for node, position in uses:
                node.replace_input_with(position, wide)
        else:
            weight.const_value, weight.type = _to_float32(weight.const_value), ir.TensorType(_FLOAT)
    graph.sort()
    return True


def _to_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
