"""Taking `num_logits_to_keep` out of a graph, for a provider that would misread its Slice.

The graph then gives every row, and rows.py drops the unwanted ones with a Gather instead.
"""

import onnx_ir as ir

from genloop_models.capabilities import Capabilities
from genloop_models.graph.follow import TO_THE_END, before, dims, input_of, made_by, numbers
from genloop_models.graph.preflight import faults
from genloop_models.planning.analysis.interface import Interface
from genloop_models.planning.rewrite.editor import Editor

_KEEP_THE_VALUE = "Cast", "Identity", "Reshape", "Unsqueeze"


def drop_logit_count(model: ir.Model, interface: Interface, target: Capabilities) -> bool:
    """Says whether the graph was changed."""
    count = interface.inputs.get("num_logits_to_keep")
    if count is None or (dims(interface.logits) or ())[1] > 0:
        return False
    cuts = [node for node in model.graph if _keeps_last_rows(node, count) and faults(node, target)]
    editor = Editor(model, prefix="genloop/count/")
    for cut in cuts:
        assert cut.inputs[0] is not None
        editor.replace(cut.outputs[0], cut.inputs[0])
    if cuts:
        editor.tidy()
    return bool(cuts)


def _keeps_last_rows(node: ir.Node, count: ir.Value) -> bool:
    """Whether the node is `x[:, -count:]`."""
    if node.op_type != "Slice":
        return False
    negation = made_by(before(input_of(node, 1), *_KEEP_THE_VALUE), "Neg")
    ends, axes, steps = (numbers(before(input_of(node, at), *_KEEP_THE_VALUE)) for at in (2, 3, 4))
    is_plain = axes == [1] and (steps == [1] or input_of(node, 4) is None)
    is_counted = before(input_of(negation, 0), *_KEEP_THE_VALUE) is count
    return is_plain and is_counted and (ends or [0])[0] >= TO_THE_END
