"""Replaces patterns of ONNX nodes with fewer or quicker nodes, without rewriting weight files.

For example, a residual Add and the RMS norm after it become one SkipSimplifiedLayerNormalization
node, called a skip norm here.
"""

from collections import defaultdict
from dataclasses import replace

import onnx_ir as ir

from genloop_models.graph.patterns import (
    DTYPE_NAMES,
    RMS_NORMS,
    SKIP_NORMS,
    activation_shape,
    attribute,
    dims,
    input_of,
    is_used,
    last_axis_slice,
    last_dim,
    match_producer,
    operator,
    reduces_last_axis,
    scalar,
)
from genloop_models.planning.rewrite.editor import Editor

_MIN_SLICES = 4  # A Split of fewer parts, and the Slice before it, would save nothing.
_L2_EPSILON = 1e-20  # L2 normalisation has no epsilon. This only keeps zeros from becoming NaN.


def fuse_rms_norms(editor: Editor) -> int:
    """Replace each `x / sqrt(mean(x * x) + epsilon)` with an RMS norm node.

    Casts to float32 and back around the pattern are removed too. Return the number of replacements.
    """
    fused = 0
    for divide in [node for node in editor.graph if node.op_type == "Div"]:
        source, result = divide.inputs[0], divide.outputs[0]
        shift = match_producer(input_of(match_producer(divide.inputs[1], "Sqrt"), 0), "Add")
        mean = match_producer(input_of(shift, 0), "ReduceMean")
        square = match_producer(input_of(mean, 0), "Mul")
        epsilon, width = scalar(input_of(shift, 1)), last_dim(source)
        if not (source and mean and square and epsilon is not None and width > 0):
            continue
        if tuple(square.inputs) != (source, source) or not reduces_last_axis(mean):
            continue
        # The norm node accumulates in float32 whatever its input's type.
        narrow, after = input_of(match_producer(source, "Cast"), 0), result.consumers()
        if narrow and [attribute(node, "to") for node in after] == [narrow.dtype]:
            source, result = narrow, after[0].outputs[0]
        if source.dtype not in DTYPE_NAMES:
            continue
        ones = editor.constant([1] * width, DTYPE_NAMES[ir.DataType(source.dtype or 0)])
        name = "RMSNormalization" if editor.opset >= 23 else "SimplifiedLayerNormalization"
        editor.replace(result, editor.op(name, source, ones, axis=-1, epsilon=float(epsilon)))
        fused += 1
    return fused


def fuse_l2_norms(editor: Editor) -> int:
    """Replace each L2 normalisation with one equivalent RMS norm node, and return how many."""
    # Unlike RMS norms, LpNormalization and ReduceSumSquare are not known to survive graph capture.
    fused = 0
    for node in list(editor.graph):
        if (x := _match_l2_norm(node)) is None or x.dtype not in DTYPE_NAMES:
            continue
        if (size := last_dim(x)) > 0:
            gain = editor.constant([size**-0.5] * size, ir.DataType(x.dtype or 0).numpy())
            norm = editor.op("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=_L2_EPSILON)
            editor.replace(node.outputs[0], norm)
            fused += 1
    return fused


def _match_l2_norm(node: ir.Node) -> ir.Value | None:
    x = input_of(node, 0)
    if operator(node) == "LpNormalization":
        return x if (attribute(node, "p", 2), attribute(node, "axis", -1)) == (2, -1) else None
    root = match_producer(input_of(node, 1), "Sqrt")
    squares = match_producer(input_of(root, 0), "ReduceSumSquare")
    if node.op_type != "Div" or not squares or squares.inputs[0] is not x:
        return None
    return x if reduces_last_axis(squares) else None


def fuse_residual_norms(editor: Editor) -> int:
    """Fuse each residual Add and the RMS norm after it into one node, and return how many.

    `norm(a + b)` becomes `SkipSimplifiedLayerNormalization(a, b)`. So does `norm((a + b) * scale)`
    for a positive constant `scale`, because normalising cancels the scale.
    """
    joined = 0
    for norm in [node for node in editor.graph if node.op_type in RMS_NORMS]:
        scaled = match_producer(norm.inputs[0], "Mul")
        scale = scalar(scaled.inputs[1]) if scaled else 1
        add = match_producer(scaled.inputs[0] if scaled else norm.inputs[0], "Add")
        if not (add and scale and scale > 0 and attribute(norm, "axis", -1) == -1):
            continue
        shapes = {activation_shape(value) for value in (*add.inputs, add.outputs[0])}
        weight, (shape, *others) = norm.inputs[1], shapes
        weight_fits = weight and dims(weight) == shape[2:] and weight.dtype == add.outputs[0].dtype
        if others or len(shape) != 3 or not weight_fits:
            continue
        # Dropping the Mul divides the mean square by `scale**2`, so epsilon is divided to match.
        epsilon = float(attribute(norm, "epsilon", 1e-5) / scale**2)
        skip = editor.node(SKIP_NORMS[1], *add.inputs, weight, output_count=4, epsilon=epsilon)
        skip.outputs[1].name = skip.outputs[2].name = ""
        editor.replace(norm.outputs[0], skip.outputs[0])
        editor.replace(add.outputs[0], skip.outputs[3])
        joined += 1
    return joined


def convert_to_skip_norms(editor: Editor) -> int:
    """Replace RMS norms with SkipSimplifiedLayerNormalization nodes, and return how many.

    That operator computes `norm(a + b)`, and on some providers it is faster than a plain RMS norm.
    `norm(x)` becomes `norm(x + x)`, which is equal because normalising cancels any scale. Norms in
    float16 are left alone, because `x + x` could overflow.
    """
    editor.sort_and_prune()
    doubled = 0
    for norm in [node for node in editor.graph if node.op_type in RMS_NORMS]:
        x, weight = norm.inputs[:2]
        shape = activation_shape(x)
        if not (
            x
            and weight
            and x.dtype == weight.dtype
            and x.dtype in (ir.DataType.BFLOAT16, ir.DataType.FLOAT)
            and attribute(norm, "axis", -1) == -1
            and len(shape) in (3, 4)
            and min(shape[2:]) > 0
            and dims(weight) == shape[-1:]
            and not any(map(is_used, norm.outputs[1:]))
        ):
            continue
        has_heads = len(shape) == 4  # The skip norm takes three axes at most.
        rows = editor.reshape(x, 0, -1, shape[-1]) if has_heads else x
        # Doubling `x` multiplies the mean square by four, so epsilon is multiplied to match.
        epsilon = 4 * attribute(norm, "epsilon", 1e-5)
        normed = editor.op(SKIP_NORMS[1], rows, rows, weight, epsilon=float(epsilon))
        result = editor.reshape(normed, 0, -1, *shape[2:]) if has_heads else normed
        editor.replace(norm.outputs[0], result)
        doubled += 1
    return doubled


def feed_float_positions(editor: Editor) -> None:
    """Replace each `Cast(position_ids)` to float32 with a graph input, saving a kernel launch."""
    for feed in [feed for feed in editor.feeds if feed.role == "position_ids"]:
        for node in editor.get_or_add_input(feed).consumers():
            if node.op_type == "Cast" and attribute(node, "to") == ir.DataType.FLOAT:
                floats = editor.get_or_add_input(replace(feed, dtype="float32"))
                node.outputs[0].replace_all_uses_with(floats)


def merge_slices(editor: Editor, max_outputs: int) -> int:
    """Replace Slices that cut adjacent, equal-sized parts from one tensor with a single Split.

    Gemma 4, for example, takes a Slice of the same tensor in every layer, and each is a kernel
    launch. No Split gets more than `max_outputs` outputs. Return the number of Slices replaced.
    """
    siblings = defaultdict[tuple[ir.Value, int], dict[int, ir.Node]](dict)
    for node in editor.graph:
        source = node.inputs[0] if node.op_type == "Slice" else None
        shape = dims(source)
        kept = last_axis_slice(node, len(shape)) if shape else None
        if source and shape and kept and 0 <= kept.start < kept.stop <= shape[-1]:
            siblings[source, len(kept)][kept.start] = node
    joined = 0
    for (source, size), nodes in siblings.items():
        for starts in _contiguous_runs(sorted(nodes), size, max_outputs):
            if len(starts) >= _MIN_SLICES:
                whole = editor.op("Slice", source, [starts[0]], [starts[-1] + size], [-1])
                sizes = [size] * len(starts)
                parts = editor.multi_output_op(len(starts), "Split", whole, sizes, axis=-1)
                for start, part in zip(starts, parts, strict=True):
                    editor.replace(nodes[start].outputs[0], part)
                joined += len(starts)
    return joined


def _contiguous_runs(starts: list[int], slice_size: int, max_slices: int) -> list[list[int]]:
    """Group the sorted `starts` of slices into runs of adjacent slices, at most `max_slices` each.

    With a `slice_size` of 4, the starts [0, 4, 8, 20] give [[0, 4, 8], [20]].
    """
    runs: list[list[int]] = []
    for start in starts:
        if runs and runs[-1][-1] + slice_size == start and len(runs[-1]) < max_slices:
            runs[-1].append(start)
        else:
            runs.append([start])
    return runs
