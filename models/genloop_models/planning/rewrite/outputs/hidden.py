"""Giving out the hidden state after the final norm, which a drafter reads."""

import math

import onnx_ir as ir

from genloop_models.errors import ModelError
from genloop_models.graph.builder import tensor_type
from genloop_models.graph.follow import (
    DTYPE_NAMES,
    attribute,
    before,
    dims,
    input_of,
    is_weight,
    made_by,
    numbers,
)
from genloop_models.graph.offsets import find_offsets
from genloop_models.package.assistant import HIDDEN_FACTOR
from genloop_models.planning.plan import Output, OutputRole
from genloop_models.planning.rewrite.editor import Editor

_AFTER_THE_HEAD = "Cast", "Identity", "Mul", "Div", "Tanh"  # Softcapping, and changes of type.


def expose_hidden(editor: Editor, logits: ir.Value, role: OutputRole = "hidden") -> list[Output]:
    """Make the head's input an output. It has the rows that the logits have now.

    The result is empty if the head is not recognised.
    """
    if (hidden := find_hidden(editor, logits)) is None:
        return []
    editor.graph.outputs.append(hidden)
    assert hidden.dtype is not None
    return [Output(str(hidden.name), role, DTYPE_NAMES[hidden.dtype], (dims(hidden) or ())[-1])]


def find_hidden(editor: Editor, logits: ir.Value) -> ir.Value | None:
    """The head's input, without any factor that the converter folded into it."""
    product = before(logits, *_AFTER_THE_HEAD)
    # An export may keep the wanted rows only after the head.
    if (cut := made_by(product, "Slice")) and numbers(input_of(cut, 3)) == [1]:
        product = before(cut.inputs[0], *_AFTER_THE_HEAD)
    if found := find_offsets(product):
        product = found.node.outputs[0]
    head = made_by(product, "MatMul", "com.microsoft.MatMulNBits")
    hidden, weight = input_of(head, 0), input_of(head, 1)
    if not (head and hidden and is_weight(weight)):
        return None
    stored = before(weight, "Transpose", "Identity")
    if head.op_type == "MatMul":
        is_transposed = made_by(weight, "Transpose") is not None
        width = (dims(stored) or (-1, -1))[is_transposed]
    else:
        width, stored = attribute(head, "K"), input_of(head, 2)  # Scales have the input's type.
    dtype = hidden.dtype or (stored and stored.dtype)
    if width <= 0 or not dtype or dtype not in DTYPE_NAMES:
        return None
    if cut:
        hidden = editor.op("Slice", hidden, *cut.inputs[1:])
    if (factor := folded_factor(editor.model, HIDDEN_FACTOR)) != 1:
        hidden = editor.op("Mul", hidden, editor.constant(1 / factor, dtype.numpy()))
    hidden.type, hidden.shape = tensor_type(dtype.numpy()), ir.Shape([None, None, width])
    return hidden


def folded_factor(model: ir.Model, key: str) -> float:
    """What the converter multiplied a value by. It is 1 in any other graph."""
    text = model.metadata_props.get(key, "1")
    try:
        if 0 < (factor := float(text)) < math.inf:
            return factor
    except ValueError:
        pass
    raise ModelError(f"A graph's {key} is {text!r:.40}, not a positive number. Convert it again.")
