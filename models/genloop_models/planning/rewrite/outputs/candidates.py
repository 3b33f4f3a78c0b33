"""Finding the likeliest tokens in the graph, so that the host need not read every logit."""

import onnx_ir as ir

from genloop_models.graph.follow import DTYPES, dims
from genloop_models.planning.plan import Output, OutputRole
from genloop_models.planning.rewrite.editor import Editor


def add_candidates(editor: Editor, logits: ir.Value, count: int) -> list[Output]:
    """Add outputs for the `count` largest of some float32 logits, or half of a tiny vocabulary.

    TopK may pass over a NaN, so the sum of all the logits is an output too.
    """
    count = min(count, (dims(logits) or ())[-1] // 2)
    best, ids = editor.node("TopK", logits, editor.constant([count]), outputs=2, axis=-1).outputs
    total = editor.op("ReduceSum", logits, editor.constant([-1]))

    def output(value: ir.Value, role: OutputRole, dtype: str, width: int) -> Output:
        value.type = ir.TensorType(DTYPES[dtype])
        value.shape = ir.Shape([None, None, width])
        editor.graph.outputs.append(value)
        return Output(str(value.name), role, dtype, width)

    return [
        output(ids, "candidate_ids", "int64", count),
        output(best, "candidate_logits", "float32", count),
        output(total, "logit_sum", "float32", 1),
    ]
