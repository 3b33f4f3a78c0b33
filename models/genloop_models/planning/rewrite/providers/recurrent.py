"""Rewrites recurrent and convolution layers to use only the operators that a provider has.

These rewrites do not change what a graph computes.
"""

import onnx_ir as ir

from genloop_models.graph import layers
from genloop_models.graph.patterns import (
    CAUSAL_CONV,
    LINEAR_ATTENTION,
    attribute,
    dims,
    input_of,
    last_dim,
    operator,
)
from genloop_models.planning.analysis.interface import STATE_INPUT_INDEX
from genloop_models.planning.rewrite.editor import Editor

_FLOAT = ir.DataType.FLOAT


def rewrite_recurrent_nodes(model: ir.Model, has_fused_gates: bool) -> None:
    """Rewrite linear-attention and causal-convolution layers to run on the provider's kernels.

    `has_fused_gates` says whether the provider has operators for two steps of Gated DeltaNet: the
    decay gate and the gated norm. If not, both steps are rebuilt from standard ONNX operators.
    """
    if not any(operator(node) in STATE_INPUT_INDEX for node in model.graph):
        return
    editor = Editor(model, prefix="genloop/state/")
    for node in list(editor.graph):
        if operator(node) in (CAUSAL_CONV, LINEAR_ATTENTION):
            # Drop any ONNX function that the exporter supplied for this operator. onnxruntime would
            # run that function instead, for data types that have no kernel.
            model.functions.pop(node.op_identifier(), None)
            _drop_state_window(node)
        elif operator(node) == layers.DECAY_GATE and not has_fused_gates:
            _decompose_decay(editor, node)
        elif operator(node) == layers.GATED_NORM and not has_fused_gates:
            _decompose_gated_norm(editor, node)
    editor.sort_and_prune()


def _drop_state_window(node: ir.Node) -> None:
    """Make a recurrent or convolution node keep only its latest state.

    With the `state_window` attribute, a node keeps one state for each of the last few tokens.
    genloop never reads the earlier ones.
    """
    window = attribute(node, "state_window", 0)
    node.attributes.pop("state_window", None)
    for value in (input_of(node, STATE_INPUT_INDEX[operator(node)]), *node.outputs[1:2]):
        if window and value and value.shape:
            value.shape = ir.Shape(value.shape[1:])


def _decompose_decay(editor: Editor, node: ir.Node) -> None:
    x, bias, scale = node.inputs[:3]
    if not (x and bias and scale and x.dtype):
        return
    decay = layers.decay_gate(editor, _cast(editor, x, x.dtype, _FLOAT), bias, scale)
    editor.replace(node.outputs[0], _cast(editor, decay, _FLOAT, x.dtype))
    if (rate := input_of(node, 3)) and node.outputs[1:]:
        editor.replace(node.outputs[1], editor.op("Sigmoid", rate))


def _decompose_gated_norm(editor: Editor, node: ir.Node) -> None:
    x, weight, gate = node.inputs
    shape, size = dims(x) or dims(gate) or (), last_dim(weight)
    if not (x and weight and gate and weight.dtype and len(shape) == 3 and min(shape[2], size) > 0):
        return
    dtype, epsilon = weight.dtype, attribute(node, "epsilon", 1e-5)
    x, weight, gate = (_cast(editor, value, dtype, _FLOAT) for value in (x, weight, gate))
    y = layers.norm_heads(editor, x, weight, shape[2] // size, size, epsilon)
    if attribute(node, "activation", "silu") != "sigmoid":
        y = editor.op("Mul", y, gate)
    y = editor.op("Mul", y, editor.op("Sigmoid", gate))
    editor.replace(node.outputs[0], _cast(editor, y, _FLOAT, dtype))


def _cast(editor: Editor, value: ir.Value, current: ir.DataType, wanted: ir.DataType) -> ir.Value:
    return value if current == wanted else editor.op("Cast", value, to=int(wanted))
