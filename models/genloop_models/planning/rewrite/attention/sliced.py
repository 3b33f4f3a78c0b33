"""The sliced mask, which lets an `Attention` node take a past that holds only its window."""

import onnx_ir as ir

from genloop_models.planning.analysis.interface import CacheLayer
from genloop_models.planning.analysis.sites import Site
from genloop_models.planning.rewrite.editor import Editor


def slice_masks(
    editor: Editor,
    layer: CacheLayer,
    sites: list[Site],
    group: int,
    sliced: dict[tuple[ir.Value | None, int], ir.Value],
) -> None:
    """Cut each site's bias down to its last columns, one for each row of the present.

    `sliced` holds the biases that have been cut already, so that layers share them.
    """
    for site in sites:
        bias = site.node.inputs[3]
        if (bias, group) not in sliced:
            rows = editor.op("Shape", layer.past[0], start=2, end=3)
            new = editor.op("Shape", bias, start=2, end=3)
            columns = editor.op("Shape", bias, start=3, end=4)
            first = editor.op("Sub", columns, editor.op("Add", rows, new))
            sliced[bias, group] = editor.op("Slice", bias, first, columns, editor.constant([3]))
            sliced[bias, group].type = bias.type if bias else None
        site.node.replace_input_with(3, sliced[bias, group])
        site.rewrites.append("mask sliced to the window")
    # The declared sizes would tie these tensors to the full layers' lengths.
    changed = [*layer.past, *layer.present]
    for value in changed:
        changed += [
            n.outputs[0] for n in value.consumers() if n.op_type in ("Transpose", "Reshape")
        ]
        if value.shape is not None:
            value.shape = ir.Shape([d if isinstance(d, int) else None for d in value.shape])
