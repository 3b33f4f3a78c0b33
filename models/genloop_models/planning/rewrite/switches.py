"""Letting a graph choose its rotary table by the whole sequence's length, in every chunk."""

import numpy as np
import onnx_ir as ir

from genloop_models.graph.follow import attribute, constant, made_by
from genloop_models.planning.analysis.switches import Switch
from genloop_models.planning.rewrite.editor import Editor

_INPUT = "tokens_to_come"


def count_later_tokens(model: ir.Model, switches: list[Switch]) -> None:
    """Lower each switch's bound by a new input: the number of tokens that follow the step.

    Without this a chunked prompt gets wrong keys, so it is done even when rewrites are off.
    """
    editor = Editor(model, prefix="genloop/switch/")
    model.graph.inputs.append(to_come := ir.val(_INPUT, ir.DataType.INT64, []))
    for switch in switches:
        bound = switch.node.inputs[switch.bound]
        lowered = editor.op("Sub", bound, editor.op("Cast", to_come, to=_element_type(bound)))
        switch.node.replace_input_with(switch.bound, lowered)
    model.graph.sort()


def _element_type(value: ir.Value | None) -> int:
    """Of a constant, which may have been cast. Its type need not be declared."""
    if cast := made_by(value, "Cast"):
        return int(attribute(cast, "to"))
    stored = constant(value)
    declared = value.dtype if value else None
    return int(declared or ir.DataType.from_numpy(np.asarray(stored).dtype))
