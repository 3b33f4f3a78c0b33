"""Joining a run of equal Slices into one Split, which is one kernel in place of one for each.

Gemma 4 cuts each layer's own input from one tensor in this way.
"""

from collections import defaultdict

import onnx_ir as ir

from genloop_models.graph.follow import dims
from genloop_models.graph.shapes import last_axis_slice
from genloop_models.planning.rewrite.editor import Editor

_FEWEST = 4  # A Split of fewer parts, and the Slice before it, would save nothing.


def join_slices(editor: Editor, most_parts: int) -> int:
    """Returns the number of Slices that were replaced."""
    siblings = defaultdict[tuple[ir.Value, int], dict[int, ir.Node]](dict)
    for node in editor.graph:
        source = node.inputs[0] if node.op_type == "Slice" else None
        shape = dims(source)
        kept = last_axis_slice(node, len(shape)) if shape else None
        if source and shape and kept and 0 <= kept.start < kept.stop <= shape[-1]:
            siblings[source, len(kept)][kept.start] = node
    joined = 0
    for (source, size), nodes in siblings.items():
        for starts in _runs(sorted(nodes), size, most_parts):
            if len(starts) >= _FEWEST:
                whole = editor.op("Slice", source, [starts[0]], [starts[-1] + size], [-1])
                parts = editor.ops(len(starts), "Split", whole, [size] * len(starts), axis=-1)
                for start, part in zip(starts, parts, strict=True):
                    editor.replace(nodes[start].outputs[0], part)
                joined += len(starts)
    return joined


def _runs(starts: list[int], size: int, longest: int) -> list[list[int]]:
    """Groups of slices that follow each other with no gap."""
    runs: list[list[int]] = []
    for start in starts:
        if runs and runs[-1][-1] + size == start and len(runs[-1]) < longest:
            runs[-1].append(start)
        else:
            runs.append([start])
    return runs
