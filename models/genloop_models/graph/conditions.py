"""Detects uses of ONNX operators that an execution provider would reject or miscompute.

Each function tests one node for one problem, such as a Conv with uneven padding. Most of the
problems are bugs in AMD's `hip` provider. `CONDITIONS` lists the tests, keyed by the phrase that
error messages use for each. preflight.py runs them before a model loads.
"""

import math
from collections.abc import Callable
from itertools import takewhile

import onnx_ir as ir

from genloop_models.capabilities import Condition
from genloop_models.graph.inference import InferredShape, InferredShapes
from genloop_models.graph.patterns import (
    GQA,
    GQA_PAST_KEYS,
    GQA_ROPE_TABLES,
    SLICE_TO_END,
    attribute,
    constant_list,
    dims,
    has_no_tokens,
    input_of,
    is_used,
    match_producer,
    trace_through,
)

NARROW_MAX_OUTPUTS = 64
NARROW_MATRIX: Condition = (
    "a 4-bit matrix of at most 64 outputs, whose inputs are an odd multiple of 32,"
)
_PAST_KEY = 4  # Among the inputs of `Attention`.
_MAX_BOUND_DEPTH = 8  # The `hip` provider follows a Slice's bound back through this many nodes.


def _uses_non_last_axis(node: ir.Node, shapes: InferredShapes) -> bool:
    return attribute(node, "axis", -1) not in (-1, len(shapes.shape_of(node.inputs[0]) or ()) - 1)


def _has_partial_rotary(node: ir.Node, shapes: InferredShapes) -> bool:
    table, past = dims(input_of(node, GQA_ROPE_TABLES[0])), dims(input_of(node, GQA_PAST_KEYS))
    return bool(table and past and 0 < 2 * table[-1] < past[-1])


def _has_small_blocks(node: ir.Node, shapes: InferredShapes) -> bool:
    bits = attribute(node, "expert_weight_bits" if node.op_type == "QMoE" else "bits", 4)
    return bool(bits == 4 and attribute(node, "block_size", 0) < 32)


def _quantised_matrices(node: ir.Node) -> tuple[int, list[tuple[int, int]]]:
    """Return a MatMulNBits or QMoE node's bits per weight, and each matrix's (rows, columns)."""
    if node.op_type == "QMoE":
        bits, stacks = attribute(node, "expert_weight_bits", 4), map(dims, node.inputs[2:6:3])
        shapes = (shape for shape in stacks if shape and len(shape) == 3)
        return bits, [(rows, size * 8 // max(bits, 1)) for _, rows, size in shapes]
    return attribute(node, "bits", 4), [(attribute(node, "N", 0), attribute(node, "K", 0))]


def has_narrow_matrix(node: ir.Node) -> bool:
    """Return whether AMD's `hip` provider may read out of bounds on this node's 4-bit matrix.

    The provider's autotuned kernels can do so if the matrix's output size is at most 64 and its
    input size is an odd multiple of 32. genloop calls such a matrix *narrow*.
    """
    bits, matrices = _quantised_matrices(node)
    return bits == 4 and any(n <= NARROW_MAX_OUTPUTS and k % 64 == 32 for n, k in matrices)


def _has_partial_block(node: ir.Node, shapes: InferredShapes) -> bool:
    """Return whether AMD's `hip` provider would misread a quantised matrix with padded rows.

    For example, with blocks of 64, a row of 96 weights is padded to 128. The provider assumes that
    rows have no padding.
    """
    (bits, matrices), block = _quantised_matrices(node), max(attribute(node, "block_size", 0), 1)
    # A 4-bit MatMulNBits with an input size not divisible by 32 gets a slow but correct kernel.
    has_exception = bits == 4 and node.op_type == "MatMulNBits"
    return any(size % block and not (has_exception and size % 32) for _, size in matrices)


def _has_odd_zero_points(node: ir.Node, shapes: InferredShapes) -> bool:
    """Return whether a 4-bit embedding table has an odd number of zero points in each row.

    Two zero points share a byte, so such a row ends with half a byte of padding. AMD's `hip`
    provider assumes no padding, and misreads the zero points.
    """
    blocks = (dims(node.inputs[2]) or (0,))[-1]
    return input_of(node, 3) is not None and attribute(node, "bits", 4) == 4 and blocks % 2 == 1


def _reads_shared_kv(node: ir.Node, shapes: InferredShapes) -> bool:
    """Return whether an attention node takes its keys from another attention node's KV cache."""
    keys = trace_through(input_of(node, 1), "Reshape", "Transpose")
    writer = match_producer(keys, "Attention", GQA)
    return writer is not None and keys in writer.outputs[1:]


def _has_different_qk_lengths(node: ir.Node, shapes: InferredShapes) -> bool:
    queries, keys = (shapes.shape_of(input_of(node, position)) for position in (0, 1))
    if not (queries and keys) or input_of(node, _PAST_KEY) or _reads_shared_kv(node, shapes):
        return False
    return shapes.sizes_differ(queries[-2], keys[-2])


def _has_unread_result(node: ir.Node, shapes: InferredShapes) -> bool:
    return any(output.name and not is_used(output) for output in node.outputs)


def _pads_unevenly(node: ir.Node, shapes: InferredShapes) -> bool:
    """Return whether a Conv has more padding at one end than at the other.

    A Pad node just before the Conv counts too, because onnxruntime folds the two together.
    """
    earlier = constant_list(input_of(match_producer(node.inputs[0], "Pad"), 1)) or []
    paddings = list(attribute(node, "pads", [])), earlier
    return any(pads[: len(pads) // 2] != pads[len(pads) // 2 :] for pads in paddings)


def _has_rank_over_four(node: ir.Node, shapes: InferredShapes) -> bool:
    return any(len(shapes.shape_of(value) or ()) > 4 for value in node.inputs)


def _broadcasts_dynamic_axes(node: ir.Node, shapes: InferredShapes) -> bool:
    """Return whether a node broadcasts two different dynamic sizes, such as [n] + [m].

    AMD's `hip` provider always gives the result the first operand's size, n. That is wrong if n is
    1 at run time and m is larger.
    """
    operands = [shapes.shape_of(value) or () for value in node.inputs]
    for axis in range(1, max(map(len, operands)) + 1):
        names = [s[-axis] for s in operands if len(s) >= axis and isinstance(s[-axis], str)]
        if any(shapes.sizes_differ(names[0], name) for name in names):
            return True
    return False


def _requested_sizes(shape: ir.Value | None, shapes: InferredShapes) -> list[int | None]:
    """Return the sizes that a Reshape or Expand requests in `shape`. A run-time size is None."""
    if (whole := constant_list(shape)) is not None:
        return whole
    sizes: list[int | None] = []
    joined = match_producer(shape, "Concat")
    for part in joined.inputs if joined else ():
        (length, *_) = shapes.shape_of(part) or (1,)
        sizes += constant_list(part) or [None] * (length if isinstance(length, int) else 1)
    return sizes


def _expands_dynamic_axis_with_one(node: ir.Node, shapes: InferredShapes) -> bool:
    source, target = shapes.shape_of(node.inputs[0]) or (), _requested_sizes(node.inputs[1], shapes)
    pairs = zip(reversed(source), reversed(target), strict=False)
    return any(wanted == 1 and not isinstance(size, int) for size, wanted in pairs)


def _is_misinferred_reshape(node: ir.Node, shapes: InferredShapes) -> bool:
    """Return whether AMD's `hip` provider would give this Reshape the wrong output shape.

    The provider guesses the sizes of dynamic axes, and can guess wrongly. For example, it treats
    reshaping [n, m] to [m, n] as doing nothing. It can also read a 0 in the requested shape as an
    empty axis, where ONNX means "copy the input's size".
    """
    source, result = shapes.shape_of(node.inputs[0]), shapes.shape_of(node.outputs[0])
    if not source or not result or all(isinstance(size, int) for size in (*source, *result)):
        return False
    target = _requested_sizes(node.inputs[1], shapes)
    # The provider guesses the dynamic sizes from the static ones on both sides. It reads the
    # requested shape only if they leave the answer ambiguous.
    old, new = _static_sizes(source), _static_sizes(result)
    if len(old) != len(new):
        groups = _merged_axis_groups(*sorted((old, new), key=len, reverse=True))
        if groups and (len(new) < len(old) or all(group.count(None) < 2 for group in groups)):
            return False
    elif old == new:  # The provider assumes that this Reshape does nothing.
        return any(map(shapes.sizes_differ, source, result)) and set(source) == set(result)
    elif (axis := _absorbing_axis(old, new)) is not None:
        is_kept = source[axis] is not None and source[axis] == result[axis]
        return is_kept or target[axis : axis + 1] == [0]
    return 0 in target and not attribute(node, "allowzero")


_StaticSizes = tuple[int | None, ...]


def _static_sizes(shape: InferredShape) -> _StaticSizes:
    return tuple(size if isinstance(size, int) else None for size in shape)


def _merged_axis_groups(longer: _StaticSizes, shorter: _StaticSizes) -> list[_StaticSizes] | None:
    """Work out which axes a Reshape merges to turn the shape `longer` into `shorter`.

    For example, (2, 3, 4) to (6, 4) gives [(2, 3), (4,)]. Return None if no grouping fits, or if
    dynamic axes make it ambiguous, as in (None, None, None) to (None, None).
    """
    forward = _match_axis_runs(longer, shorter)
    backward = _match_axis_runs(longer[::-1], shorter[::-1])
    if forward is None or backward is None:
        return None
    return forward if forward == [run[::-1] for run in reversed(backward)] else None


def _match_axis_runs(longer: _StaticSizes, shorter: _StaticSizes) -> list[_StaticSizes] | None:
    """Group adjacent axes of the shape `longer`, so that merging each group gives `shorter`.

    For example, (2, 3, 4) and (6, 4) give [(2, 3), (4,)]. The groups omit axes of size 1. Matching
    is greedy from the left, and does not check for other solutions. Return None if it fails.
    """
    # As in MLIR, matching starts at the left, and each size takes the first run of axes that fits.
    runs: list[_StaticSizes] = []
    for index, size in enumerate(shorter):
        spans = ((start, end) for end in range(1, len(longer) + 1) for start in range(end))
        start, end = next(((a, b) for a, b in spans if _product(longer[a:b]) == size), (0, 0))
        if not end or (start and (not index or shorter[index - 1] is not None)):
            return None
        if start:  # Skipped axes join the previous run, whose size is dynamic.
            runs[-1] += longer[:start]
        end = len(longer) if size is None and index == len(shorter) - 1 else end
        runs, longer = [*runs, longer[start:end]], longer[end:]
    return [tuple(s for s in run if s != 1) for run in runs] if _product(longer) == 1 else None


def _product(sizes: _StaticSizes) -> int | None:
    return None if None in sizes else math.prod(filter(None, sizes))


def _absorbing_axis(old: _StaticSizes, new: _StaticSizes) -> int | None:
    """Return the dynamic axis that AMD's `hip` provider would resize to make a Reshape fit.

    `old` and `new` are the shapes before and after, with None for a dynamic size. For example,
    (None, 8) to (None, 4) returns 0: axis 1 is halved, so the provider doubles axis 0.

    Return None unless exactly one static size changes, is multiplied or divided by an integer, and
    is next to a dynamic axis.
    """
    changed = [axis for axis in range(len(old)) if old[axis] != new[axis]]
    if len(changed) != 1:
        return None
    axis, first, second = changed[0], old[changed[0]], new[changed[0]]
    if not (first and second) or max(first, second) % min(first, second):
        return None
    return next((n for n in (axis - 1, axis + 1) if 0 <= n < len(old) and old[n] is None), None)


def _reduced_axes(node: ir.Node, rank: int) -> set[int]:
    """Return the axes that a node reduces. Negative axes are converted using the input's `rank`.

    The set is empty if the axes are computed at run time.
    """
    axes: list[int] | None
    if node.op_type == "LpNormalization":
        axes = [attribute(node, "axis", -1)]
    elif operand := input_of(node, 1):
        axes = constant_list(trace_through(operand, "Cast", "Reshape", "Unsqueeze"))
    else:
        axes = attribute(node, "axes", [])
    if axes is None or not rank:
        return set()
    if not axes and not attribute(node, "noop_with_empty_axes"):
        return set(range(rank))
    return {axis % rank for axis in axes}


def _reduces_wrong_axes(node: ir.Node, shapes: InferredShapes) -> bool:
    """Return whether AMD's `hip` provider would run a node such as ReduceSum over the wrong axes.

    The provider ignores the node's `axes`, and guesses them by comparing the input and output
    shapes. It also cannot reduce axes that are not adjacent, such as 0 and 2.
    """
    source = _static_sizes(shapes.shape_of(node.inputs[0]) or ())
    reduced = _reduced_axes(node, len(source))
    # An axis of size 1 makes no difference to where the elements lie.
    run = [axis for axis in sorted(reduced) if source[axis] != 1]
    if not run:
        return False
    if any(source[axis] != 1 and axis not in reduced for axis in range(run[0], run[-1])):
        return True
    result = tuple(
        1 if axis in reduced else size
        for axis, size in enumerate(source)
        if axis not in reduced or attribute(node, "keepdims", 1)
    )
    return _assumed_stride(source, result) != _product(source[run[-1] + 1 :])


def _assumed_stride(source: _StaticSizes, result: _StaticSizes) -> int | None:
    """Return AMD's `hip` provider's guess at the stride of the axis that a Reduce node reduces.

    `source` and `result` are the node's input and output shapes. The provider multiplies together
    the trailing sizes that both share. For example, (2, 3, 4, 5) and (2, 1, 4, 5) give 4 * 5 = 20.
    If `source` has a dynamic axis, the guess is always 1.
    """
    if None in source:
        return 1
    pairs = zip(reversed(source), reversed(result), strict=False)
    return _product(tuple(size for size, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _shifts_dynamic_axis(node: ir.Node, shapes: InferredShapes) -> bool:
    """Return whether a reduction drops an axis, and so moves a dynamic axis to a lower index.

    AMD's `hip` provider then takes the size from the wrong input axis. For example, reducing axis 0
    of [1, seq] should give [seq], but the provider infers [1].
    """
    source = shapes.shape_of(node.inputs[0]) or ()
    reduced = _reduced_axes(node, len(source))
    if not reduced or attribute(node, "keepdims", 1) or _reduces_wrong_axes(node, shapes):
        return False
    kept = (size for axis, size in enumerate(source) if axis not in reduced)
    pairs = zip(kept, source, strict=False)
    return any(not isinstance(size, int) and size != taken for size, taken in pairs)


def _sliced_axes(node: ir.Node) -> list[int] | None:
    """Return the axes that a Slice cuts, or None if they are not constant."""
    if axes := input_of(node, 3):
        return constant_list(axes)
    return list(range(len(constant_list(input_of(node, 1)) or ()))) or None


def _is_constant(value: ir.Value | None, shapes: InferredShapes) -> bool:
    """Return whether a node's input is omitted, or counts as a constant at load time."""
    # An untyped input is a parameter of an ONNX function. Its caller may pass a constant, so it
    # gets the benefit of the doubt.
    if value is None or (value.is_graph_input() and value.type is None):
        return True
    return shapes.is_folded(value)


def _is_inferable_bound(bound: ir.Value | None, shapes: InferredShapes, depth: int = 0) -> bool:
    """Return whether AMD's `hip` provider can evaluate `bound`, a Slice's start or end.

    The provider needs both bounds to infer the result's shape. It understands only constants,
    tensor sizes, Add, Sub and Mul. So `size - 1` works, but `Neg(size)` does not.
    """
    if depth > _MAX_BOUND_DEPTH:
        return False
    if _is_constant(bound, shapes):
        return True
    if node := match_producer(bound, "Gather"):
        reads_shape = match_producer(node.inputs[0], "Shape") is not None
        return reads_shape and len(constant_list(node.inputs[1]) or ()) == 1
    if node := match_producer(bound, "Add", "Sub", "Mul"):
        return all(_is_inferable_bound(value, shapes, depth + 1) for value in node.inputs)
    if (node := match_producer(bound, "Identity", "Cast")) and (source := node.inputs[0]):
        # onnxruntime removes these where they change nothing.
        is_idle = attribute(node, "to", ir.DataType.INT64) == ir.DataType.INT64
        is_idle &= shapes.type_name(source) == "int64"
        return is_idle and _is_inferable_bound(source, shapes, depth)
    return match_producer(bound, "Shape") is not None


def _is_misinferred_slice(node: ir.Node, shapes: InferredShapes) -> bool:
    """Return whether AMD's `hip` provider would infer the wrong length for this Slice's result.

    When the provider cannot work out the length, it assumes that nothing is cut off. That happens,
    for example, if the Slice's step is computed at run time.
    """
    starts, ends, axes, steps = (input_of(node, position) for position in (1, 2, 3, 4))
    if _is_static_slice(node, shapes) or not shapes.is_dynamic(node.outputs[0], _sliced_axes(node)):
        return False
    if _has_negative_step(node):
        reverses = constant_list(starts) == constant_list(steps) == [-1]
        return not (reverses and (constant_list(ends) or [0])[0] <= -SLICE_TO_END)
    has_bounds = _is_inferable_bound(starts, shapes) and _is_inferable_bound(ends, shapes)
    return not (has_bounds and _is_constant(axes, shapes) and _is_constant(steps, shapes))


def _has_negative_step(node: ir.Node) -> bool:
    return any(step < 0 for step in constant_list(input_of(node, 4)) or ())


def _is_static_slice(node: ir.Node, shapes: InferredShapes) -> bool:
    are_constant = all(_is_constant(value, shapes) for value in node.inputs[1:])
    return are_constant and not shapes.is_dynamic(node.inputs[0], _sliced_axes(node))


def _copies_a_slice_of_bytes(node: ir.Node, shapes: InferredShapes) -> bool:
    """Return whether AMD's `hip` provider would fail on this Slice of bool or 8-bit data.

    The provider cannot copy such data, so the slice must be one that it can take without a copy.
    That requires constant bounds, a positive step, and a fixed size for every sliced axis.
    """
    source = node.inputs[0]
    has_bytes = source is not None and shapes.type_name(source) in ("bool", "int8", "uint8")
    return has_bytes and (_has_negative_step(node) or not _is_static_slice(node, shapes))


# In these descriptions, "fixed" means known at load (static), and "varies" means dynamic.
CONDITIONS: dict[Condition, Callable[[ir.Node, InferredShapes], bool]] = {
    "being used": lambda node, shapes: True,
    "an inner axis": _uses_non_last_axis,
    "an empty K and V": lambda node, shapes: has_no_tokens(input_of(node, 1)),
    "a partial rotation": _has_partial_rotary,
    "another layer's cache as K and V": _reads_shared_kv,
    "a K of another length than Q, with no past,": _has_different_qk_lengths,
    "a result that nothing reads": _has_unread_result,
    "more padding at one end than the other": _pads_unevenly,
    "leaving out kernel_shape": lambda node, shapes: "kernel_shape" not in node.attributes,
    "a block of under 32 weights of 4 bits": _has_small_blocks,
    NARROW_MATRIX: lambda node, shapes: has_narrow_matrix(node),
    "a row of weights that ends within a block": _has_partial_block,
    "packed zero points for an odd number of blocks": _has_odd_zero_points,
    "having over 1,024 experts": lambda node, shapes: (dims(node.inputs[2]) or (0,))[0] > 1024,
    "an operand of over four axes": _has_rank_over_four,
    "a broadcast between two axes that both vary": _broadcasts_dynamic_axes,
    "a 1 in its shape, for an axis that varies,": _expands_dynamic_axis_with_one,
    "a shape that does not follow from its types": _is_misinferred_reshape,
    "a choice of axes that does not follow from its types": _reduces_wrong_axes,
    "dropping an axis before one that varies": _shifts_dynamic_axis,
    "a length that does not follow from constants and sizes": _is_misinferred_slice,
    "a cut of booleans or bytes that is not fixed": _copies_a_slice_of_bytes,
}
