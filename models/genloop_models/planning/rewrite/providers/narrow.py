"""Pads small 4-bit weight matrices to sizes that the HIP provider computes correctly.

The padding dequantises to zero, so results are unchanged. A node that cannot be padded is left as
it is, and graph/preflight.py then reports it.
"""

from collections.abc import Mapping
from contextlib import suppress
from math import prod

import numpy as np
import onnx_ir as ir

from genloop_models.capabilities import Capabilities
from genloop_models.graph.conditions import NARROW_MATRIX, NARROW_MAX_OUTPUTS, has_narrow_matrix
from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import (
    MATMUL_NBITS,
    PatternMismatchError,
    attribute,
    dims,
    input_of,
    require,
)
from genloop_models.graph.weights import stored_values
from genloop_models.planning.rewrite.editor import Editor

_BLOCK = 32
_MAX_PADDED_BYTES = 4 << 20  # The limit for a padded weight, since it is stored inside the graph.


def pad_narrow_matrices(graph_file: GraphFile, capabilities: Capabilities) -> int:
    """Pad the 4-bit matrices that the HIP provider may misread, and return how many nodes changed.

    HIP's bug affects matrices with at most 64 output channels and an input size that is an odd
    multiple of 32, such as 96. genloop calls them *narrow*.
    """
    if not any(rule.condition == NARROW_MATRIX for rule in capabilities.operator_rules):
        return 0
    editor, done = Editor(graph_file.model, prefix="genloop/narrow/"), 0
    for node in [n for n in editor.graph if n.op_type in _PADDERS and has_narrow_matrix(n)]:
        with suppress(PatternMismatchError):
            _PADDERS[node.op_type](editor, graph_file, node)
            done += 1
    if done:
        editor.graph.sort()
        for name in [name for name, value in editor.graph.initializers.items() if not value.uses()]:
            del editor.graph.initializers[name]
    return done


def _pad_output_channels(editor: Editor, graph_file: GraphFile, node: ir.Node) -> None:
    """Pad a MatMulNBits node with extra output channels, and slice them off its result."""
    rows, padded_rows = attribute(node, "N"), NARROW_MAX_OUTPUTS + _BLOCK
    require(rows, "it has no outputs")
    inputs = list(node.inputs)
    for position in (1, 2, 3, 5):  # Codes, scales, zero points and the bias.
        if value := input_of(node, position):
            shape = dims(value) or (0,)
            require(shape[0] % rows == 0, "its weights do not have a row for each output")
            sizes = {0: shape[0] // rows * padded_rows}
            inputs[position] = _pad_constant(editor, graph_file, value, sizes)
    attributes = {**node.attributes, "N": padded_rows}
    wide = editor.op(MATMUL_NBITS, *inputs, **attributes)
    editor.replace(node.outputs[0], editor.op("Slice", wide, [0], [rows], [-1]))
    editor.graph.remove(node, safe=True)


def _pad_experts(editor: Editor, graph_file: GraphFile, node: ir.Node) -> None:
    """Pad a QMoE node's experts with zeros, so that their intermediate size grows by 32.

    The new size avoids a bug in AMD's HIP provider, which mishandles some small 4-bit matrices.
    """
    given = [position for position, value in enumerate(node.inputs) if value is not None]
    require(given[2:] == [2, 3, 5, 6], "it has biases or zero points")
    require(attribute(node, "block_size") == _BLOCK, "its blocks are of another size")
    require(attribute(node, "swiglu_fusion") == 1, "its gate and up rows do not alternate")
    # The bug needs at most 64 outputs and an input size that is an odd multiple of 32. Padding
    # gives gate/up over 64 outputs, and turns the down projection's odd multiple into an even one.
    size = 2 * (dims(node.inputs[5]) or (0,))[-1] + _BLOCK
    sizes = {2: {1: 2 * size}, 3: {1: 2 * size}, 5: {2: size // 2}, 6: {2: size // _BLOCK}}
    padded = {i: _pad_constant(editor, graph_file, node.inputs[i], own) for i, own in sizes.items()}
    for position, value in padded.items():
        node.replace_input_with(position, value)


def _pad_constant(
    editor: Editor, graph_file: GraphFile, value: ir.Value | None, padded_sizes: Mapping[int, int]
) -> ir.Value:
    """Return a zero-padded copy of a constant. `padded_sizes` maps axes to their new sizes."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None:
        raise PatternMismatchError("its weights are computed")
    shape = tensor.shape.numpy()
    new_shape = [padded_sizes.get(axis, size) for axis, size in enumerate(shape)]
    count = prod(new_shape)
    require(max(padded_sizes) < len(shape) and count >= prod(shape), "its weights do not fit")
    require(count * tensor.dtype.itemsize <= _MAX_PADDED_BYTES, "its weights are too large")
    padded = np.zeros(new_shape, tensor.dtype.numpy())
    # A graph can be planned without its weights, though it cannot then be run.
    if graph_file.real_paths or not isinstance(tensor, ir.ExternalTensor):
        padded[tuple(map(slice, shape))] = stored_values(tensor, graph_file)
    return editor.constant(padded, padded.dtype)


_PADDERS = {"MatMulNBits": _pad_output_channels, "QMoE": _pad_experts}
