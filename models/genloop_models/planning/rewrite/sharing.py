"""Makes onnxruntime's graphs read the same copy of the weights as genloop's fused GPU kernels."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from genloop_models.capabilities import Capabilities
from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import PatternMismatchError, attribute, operator
from genloop_models.planning.lowering.weights import stored_weight
from genloop_models.planning.plan import CACHE_ONLY_GRAPH, Plan
from genloop_models.planning.rewrite.editor import Editor
from genloop_models.planning.rewrite.speed import transposes
from genloop_models.planning.step_program import Lowering, SharedWeight, Weight

_FUSED_MATMUL = "com.microsoft.FusedMatMul"
_MATRIX_READERS = {"Gather", "GatherBlockQuantized", "Gemm", "MatMul", "MatMulNBits", "QMoE"}


def share_weights(
    graph_kind: str,
    graph_file: GraphFile,
    device_weights: Iterable[Weight],
    capabilities: Capabilities,
) -> list[SharedWeight]:
    """Make an ONNX graph reuse `device_weights`, so that the GPU holds only one copy.

    `device_weights` belong to genloop's fused GPU kernels, which run the same model outside
    onnxruntime. `graph_kind` names the graph, such as "decoder". Return the weights that are now
    shared. onnxruntime loads its own copy of any other weight.
    """
    by_stored = {_as_stored(weight): weight for weight in device_weights if weight.path}
    editor, shared = Editor(graph_file.model, prefix="genloop/shared/"), []
    for name, value in list(editor.graph.initializers.items()):
        with suppress(PatternMismatchError):
            weight = by_stored.get(stored_weight(value, graph_file))
            can_share = not capabilities.weights_as_inputs or _should_feed_as_input(value)
            if weight and can_share and _adapt_to_layout(editor, value, weight, capabilities):
                shared.append(SharedWeight(graph_kind, name, weight))
    if capabilities.uses_transposed_gemm:
        transposes.fuse_transposes_into_gemm(editor)
    editor.sort_and_prune()
    if capabilities.weights_as_inputs:
        for own in shared:
            value = editor.graph.initializers.pop(own.name)
            value.shape, value.const_value = ir.Shape(own.weight.shape), None
            editor.graph.inputs.append(value)
    elif graph_kind != "decoder":
        # A session makes a transposed copy of constant QMoE scales, a ninth of the experts' size.
        # That pays only for the decoder. As inputs, the scales are transposed in each run instead.
        nodes = (node for node in editor.graph if node.op_type == "QMoE")
        editor.graph.inputs.extend({x: None for node in nodes for x in node.inputs[3:7:3] if x})
    return shared


def _should_feed_as_input(value: ir.Value) -> bool:
    """Return whether to turn the initializer `value` into a graph input, to avoid a second copy.

    Some providers make their own copy of every initializer. An input is not copied, so it can be
    bound to the weight that genloop's fused GPU kernels already hold.
    """
    # Vectors are too small to matter, and a Cast's input must stay constant to be folded at load.
    readers = {node.op_type for node in value.consumers()}
    return readers <= _MATRIX_READERS and not value.is_graph_input()


def prune_to_cache_writes(graph_file: GraphFile, plan: Plan, lowering: Lowering) -> Lowering:
    """Strip a decoder graph, in place, down to the nodes that fill the KV cache.

    The stripped graph is for prefill. It outputs no logits, because genloop's fused GPU kernels run
    the prompt's last token. Return `lowering`, extended to list the weights that this graph shares
    with those kernels.
    """
    # In models such as Gemma 4, the last layers reuse earlier layers' caches and affect only the
    # logits. So prefill skips them, and the prompt's last token runs on the fused kernels, whose
    # whole pass is several times faster than onnxruntime on just those layers.
    editor = Editor(graph_file.model)
    presents = {tensor.present for group in plan.groups for tensor in group.tensors}
    for output in [value for value in editor.graph.outputs if value.name not in presents]:
        editor.graph.outputs.remove(output)
    editor.sort_and_prune()
    kept = [
        replace(own, graph=CACHE_ONLY_GRAPH)
        for own in lowering.shared
        if own.graph == "decoder" and own.name in editor.graph.initializers
    ]
    return replace(lowering, shared=(*lowering.shared, *kept))


def _as_stored(weight: Weight) -> Weight:
    shape = weight.shape[::-1] if weight.layout == "transposed" else weight.shape
    return replace(weight, shape=shape, layout="plain")


def _adapt_to_layout(
    editor: Editor, value: ir.Value, weight: Weight, capabilities: Capabilities
) -> bool:
    """Edit the nodes that read the initializer `value` to accept the memory layout of `weight`.

    `weight` is the same tensor as stored for genloop's fused GPU kernels, which may have transposed
    or reordered it. If it is transposed, for example, `x @ value` becomes `x @ value.T`. Return
    False, with the graph unchanged, if some node cannot take a transposed weight.
    """
    uses, tensor = list(value.uses()), value.const_value
    if weight.layout == "plain":
        return True
    if weight.layout != "transposed":
        for node, _ in uses:
            if node.op_type != "QMoE":
                raise PatternMismatchError("experts' codes are read by another operator")
        for node, _ in uses:
            node.attributes["weights_prepacked"] = ir.AttrInt64("weights_prepacked", 1)
        return True
    readers = {(operator(node), position, attribute(node, "axis")) for node, position in uses}
    if not readers <= {("MatMul", 1, None), ("Gather", 0, 1)}:
        return False
    assert isinstance(tensor, ir.ExternalTensor)
    # The graph declares the new shape. onnxruntime never reads these bytes of the file.
    value.shape = ir.Shape(weight.shape)
    stored = tensor.location, tensor.offset, tensor.length, tensor.dtype
    value.const_value = ir.ExternalTensor(*stored, shape=value.shape, name=tensor.name)
    for node, _ in uses:
        if node.op_type == "MatMul" and capabilities.uses_transposed_gemm:
            # A Gemm replaces this later.
            result = editor.op("MatMul", node.inputs[0], editor.op("Transpose", value, perm=[1, 0]))
        elif node.op_type == "MatMul":
            result = editor.op(_FUSED_MATMUL, node.inputs[0], value, transB=1)
        else:  # onnxruntime cancels this Transpose against the one that follows.
            rows = editor.op("Gather", value, node.inputs[1], axis=0)
            result = editor.op("Transpose", rows, perm=[2, 0, 1])
        editor.replace(node.outputs[0], result)
    return True
