"""Merges projections that share an input into one matmul: Q, K and V, or gate and up.

The concatenated weights are written to a new file in genloop's disk cache.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from genloop_models.files import atomic_path
from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import (
    MATMUL_NBITS,
    attribute,
    dims,
    is_used,
    operator,
    transposed_weight,
)
from genloop_models.graph.weights import stored_bytes
from genloop_models.planning.rewrite.editor import Editor

_PAGE_BYTES = 4096
_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class _Projection:
    """A MatMul or MatMulNBits that is a candidate for merging. No other node reads its weights."""

    node: ir.Node
    width: int  # The number of outputs.
    axis: int  # The axis of the stored tensors that runs over the outputs.
    tensors: list[ir.ExternalTensor]  # The weights, then any scales and zero points.


def merge_projections(
    editor: Editor, graph_file: GraphFile, weights_path: Path, max_bytes: int
) -> int:
    """Merge each set of projections that share an input into one matmul.

    A set is merged only if its weights total at most `max_bytes`. The merged weights are written
    to `weights_path`. Return the number of sets that were merged.
    """
    editor.sort_and_prune()
    alike: dict[Hashable, list[_Projection]] = defaultdict(list)
    for node in editor.graph:
        if projection := _match_projection(node):
            settings = tuple(sorted((n, a.value) for n, a in node.attributes.items() if n != "N"))
            forms = tuple((t.dtype, len(t.shape)) for t in projection.tensors)
            alike[node.inputs[0], node.op_type, settings, projection.axis, forms].append(projection)
    # The result must be split again, and only a Split into three or equal parts can be captured.
    groups = [
        p for p in alike.values() if len(p) == 3 or (len(p) == 2 and p[0].width == p[1].width)
    ]
    groups = [group for group in groups if sum(p.tensors[0].nbytes for p in group) <= max_bytes]
    if not groups:
        return 0
    location = f"{weights_path.name}:merged"
    with atomic_path(weights_path) as scratch, scratch.open("wb") as output:
        weights = [
            [
                _write_concatenated(parts, group[0].axis, graph_file, output, location, editor)
                for parts in ([p.tensors[i] for p in group] for i in range(len(group[0].tensors)))
            ]
            for group in groups
        ]
    graph_file.real_paths[location] = weights_path
    for group, tensors in zip(groups, weights, strict=True):
        _replace_with_merged(editor, group, [editor.initializer(tensor) for tensor in tensors])
    return len(groups)


def _match_projection(node: ir.Node) -> _Projection | None:
    is_plain = not any(node.inputs[4:]) and not attribute(node, "weight_prepacked")
    if operator(node) == MATMUL_NBITS and is_plain:
        values, axis, width = [v for v in node.inputs[1:] if v], 0, attribute(node, "N")
    elif operator(node) == "MatMul" and node.inputs[1]:
        stored = transposed_weight(node.inputs[1])
        values, axis = ([stored], 0) if stored else ([node.inputs[1]], 1)
        shape = dims(values[0]) or ()
        width = shape[axis] if len(shape) == 2 else None
    else:
        return None
    tensors = [v.const_value for v in values if isinstance(v.const_value, ir.ExternalTensor)]
    # A weight that something else reads would end up held twice.
    is_private = all(len(value.uses()) == 1 for value in values) and is_used(node.outputs[0])
    is_whole = len(tensors) == len(values) and all(t.dtype.bitwidth >= 8 for t in tensors)
    return _Projection(node, width, axis, tensors) if width and is_private and is_whole else None


def _write_concatenated(
    tensors: list[ir.ExternalTensor],
    axis: int,
    graph_file: GraphFile,
    output: BinaryIO,
    location: str,
    editor: Editor,
) -> ir.ExternalTensor:
    """Write the concatenation of `tensors` along `axis` to the weight file `output`.

    The data is copied a few megabytes at a time. Return the new tensor, whose external-data
    location is `location`.
    """
    offset = output.seek(-(-output.tell() // _PAGE_BYTES) * _PAGE_BYTES)
    shape = list(tensors[0].shape.numpy())
    shape[axis] = sum(tensor.shape.numpy()[axis] for tensor in tensors)
    stored = [stored_bytes(tensor, graph_file) for tensor in tensors]
    if axis == 0:
        for data in stored:
            output.write(data.data)
    else:
        step = max(_CHUNK_BYTES // (shape[1] * 4), 1)
        for row in range(0, shape[0], step):
            rows = [data.reshape(shape[0], -1)[row : row + step] for data in stored]
            output.write(np.concatenate(rows, axis=1).tobytes())
    size, name = output.tell() - offset, editor.new_name("merged")
    return ir.ExternalTensor(
        location, offset, size, tensors[0].dtype, shape=ir.Shape(shape), name=name
    )


def _replace_with_merged(editor: Editor, group: list[_Projection], weights: list[ir.Value]) -> None:
    first, widths = group[0].node, [projection.width for projection in group]
    settings = {name: setting.value for name, setting in first.attributes.items()}
    if operator(first) == MATMUL_NBITS:
        settings["N"] = sum(widths)
    elif group[0].axis == 0:
        weights = [editor.op("Transpose", weights[0], perm=[1, 0])]
    joined = editor.op(operator(first), first.inputs[0], *weights, **settings)
    split = editor.node("Split", joined, editor.constant(widths), output_count=len(group), axis=-1)
    for projection, part in zip(group, split.outputs, strict=True):
        editor.replace(projection.node.outputs[0], part)
