"""Applies all the rewrites to one decoder graph, in order.

The result includes a `Program`, the description of how to call the rewritten graph.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from genloop_models.capabilities import Capabilities
from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import DTYPE_NAMES, PatternMismatchError, require
from genloop_models.graph.shapes import declare_shapes
from genloop_models.planning.analysis.interface import DecoderInterface
from genloop_models.planning.lowering.attention import AttentionSpec
from genloop_models.planning.lowering.graphs import lower_decoder
from genloop_models.planning.plan import GraphOutput, OutputRole, Program
from genloop_models.planning.rewrite.attention.choice import AttentionChoice
from genloop_models.planning.rewrite.attention.forms import (
    RewrittenAttention,
    fuse_qk_norm_rope,
    rewrite_attention,
)
from genloop_models.planning.rewrite.attention.masked import (
    expand_placeholders,
    find_scatter_update,
)
from genloop_models.planning.rewrite.decoder import DecoderGraph
from genloop_models.planning.rewrite.editor import Editor
from genloop_models.planning.rewrite.outputs import (
    add_hidden_output,
    add_top_k_outputs,
    find_hidden,
)
from genloop_models.planning.rewrite.providers import replay
from genloop_models.planning.rewrite.speed import fusions, heads, rows, transposes
from genloop_models.planning.rewrite.speed.embedding import merge_embedding
from genloop_models.planning.rewrite.speed.projections import merge_projections
from genloop_models.planning.step_program import NO_LOWERING, Lowering


class RewriteResult(NamedTuple):
    """The outcome of rewriting a decoder graph."""

    program: Program
    notes: list[str]  # Descriptions of the rewrites that belong to no single layer.
    lowering: Lowering


def exported_program(interface: DecoderInterface) -> Program:
    """Describe the inputs and the logits output of an ONNX decoder that has not been rewritten."""
    dtype = DTYPE_NAMES[interface.logits.dtype or ir.DataType.FLOAT]
    return Program(
        feeds=tuple(interface.feeds),
        outputs=(GraphOutput(str(interface.logits.name), "logits", dtype),),
        logit_rows=interface.logit_rows,
        tokens=interface.fixed_num_tokens,
        why_uncaptured="the graph runs as it was exported",
    )


def rewrite_decoder(
    decoder: DecoderGraph,
    merged_weights_path: Path | None = None,
    for_fused_kernels: bool = False,
    prefill_only: bool = False,
) -> RewriteResult:
    """Optimise an ONNX decoder graph in place, with faster attention operators and fused nodes.

    Projections such as Q, K and V are merged only if there is a `merged_weights_path` to write to.
    With `for_fused_kernels`, the graph is also translated for genloop's fused GPU kernels.
    `prefill_only` lets attention save memory by launching more kernels. Set it only if the graph
    will never run decode.
    """
    if all(choice.form == "exported" for choice in decoder.choices):
        lowering = Lowering(why_not="the graph runs as it was exported")
        return RewriteResult(exported_program(decoder.interface), [], lowering)
    decoder.merge_rope_tables()
    graph_file, interface = decoder.graph_file, decoder.interface
    capabilities, hidden_role = decoder.options.capabilities, decoder.hidden_role
    editor, program = Editor(graph_file.model, interface.feeds), exported_program(interface)
    presents = [present for layer in interface.layers for present in layer.present]
    presents += [state.present for state in interface.states]
    for output in list(editor.graph.outputs):
        if output is not interface.logits and output not in presents:
            editor.graph.outputs.remove(output)
    declare_shapes(editor.graph)
    attention = rewrite_attention(editor, decoder.choices, capabilities)
    notes = []
    if capabilities.merges_embedding and (embedding := decoder.load_embedding()):
        try:
            merge_embedding(editor, graph_file, embedding, decoder.package, capabilities)
            notes.append("embedding graph merged")
        except PatternMismatchError as reason:
            notes.append(f"embedding graph left apart, because {reason}")

    counts = {"norms fused": fusions.fuse_rms_norms(editor)}
    if interface.states:
        counts["norms fused"] += fusions.fuse_l2_norms(editor)
    exported = program.output("logits")
    logits = next(value for value in editor.graph.outputs if value.name == exported.name)
    # Lowering comes here, because the later rewrites only suit the graph to onnxruntime's kernels.
    lowering = NO_LOWERING
    if for_fused_kernels:
        lowering = _lower_graph(editor, graph_file, interface, attention, logits, hidden_role)
    if capabilities.gqa_fuses_norm_and_rope:
        fuse_qk_norm_rope(editor, attention)
    if capabilities.prefers_skip_norm:
        counts["residual sums joined to their norms"] = fusions.fuse_residual_norms(editor)
    if exported.dtype != "float32":
        # The device casts a large vocabulary's logits to float32 much faster than NumPy does.
        wide = editor.op("Cast", logits, to=int(ir.DataType.FLOAT))
        wide.type = ir.TensorType(ir.DataType.FLOAT)
        editor.replace(logits, wide)
        logits = wide
    editor.sort_and_prune()
    trimmed, hidden = set[ir.Node](), []
    if program.logit_rows == "all":
        if hidden_role == "every_hidden":  # Rows are then dropped only after the final norm.
            hidden = add_hidden_output(editor, logits, hidden_role)
            editor.sort_and_prune()
        trimmed = rows.trim_to_logit_rows(editor, logits, attention.kv_shared_nodes)
    counts["nodes run on the wanted rows only"] = len(trimmed)
    if capabilities.pads_steps:
        rows.end_gqa_at_last_logit_row(editor, attention.kv_shared_nodes & trimmed)
    prefill_only |= lowering.program is not None
    placeholders = attention.placeholders
    score_heads = expand_placeholders(editor, placeholders, trimmed, capabilities, prefill_only)
    if hidden_role == "hidden":
        hidden = add_hidden_output(editor, logits)
    notes += ["hidden state given out for a drafter"] * len(hidden)
    # The fused kernels read the unmerged weights, so merging would add a second copy.
    if merged_weights_path and capabilities.max_merged_projection_bytes and not lowering.program:
        with suppress(OSError):  # A full or read-only cache costs speed only.
            counts["projections merged"] = merge_projections(
                editor, graph_file, merged_weights_path, capabilities.max_merged_projection_bytes
            )
    uncopied = "weights read without a transposed copy"
    if capabilities.has_fast_transposed_matmul:
        counts[uncopied] = transposes.fuse_transposes_into_matmul(editor)
    if capabilities.uses_transposed_gemm:
        counts[uncopied] = transposes.fuse_transposes_into_gemm(editor)
    if capabilities.saves_launches:
        fusions.feed_float_positions(editor)
        counts["layers' heads normalised and rotated together"] = heads.merge_qkv_norm_rope(editor)
    if capabilities.prefers_doubled_skip_norm:
        counts["norms on the quicker kernel"] = fusions.convert_to_skip_norms(editor)
    if capabilities.capturable_operators:
        counts["uneven splits sliced"] = replay.slice_uneven_splits(editor)
    if max_outputs := capabilities.max_split_outputs:
        counts["slices joined into splits"] = fusions.merge_slices(editor, max_outputs)
    outputs = [replace(exported, dtype="float32"), *hidden]
    if capabilities.num_candidates:
        outputs += add_top_k_outputs(editor, logits, capabilities.num_candidates)
        notes.append("the likeliest tokens found in the graph")
    editor.sort_and_prune()

    why_uncaptured = _why_uncaptured(editor, decoder.choices, capabilities)
    program = replace(
        program,
        feeds=tuple(editor.feeds),
        outputs=tuple(outputs),
        logit_rows="wanted" if trimmed else program.logit_rows,
        aliased_outputs=tuple(attention.aliased_outputs),
        capturable=not why_uncaptured,
        why_uncaptured=why_uncaptured,
        score_heads=score_heads,
    )
    notes += [f"{count} {what}" for what, count in counts.items() if count]
    return RewriteResult(program, notes, lowering)


def _lower_graph(
    editor: Editor,
    graph_file: GraphFile,
    interface: DecoderInterface,
    attention: RewrittenAttention,
    logits: ir.Value,
    hidden_role: OutputRole | None,
) -> Lowering:
    """Translate the decoder graph for genloop's fused kernels, or say why that fails.

    `hidden_role` is the kind of hidden-state output that a draft model needs, if any.
    """
    specs, keys_in_group = {}, Counter[int]()
    try:
        require(not interface.states, "the model has recurrent state")
        require(hidden_role != "every_hidden", "the model has an MTP head")
        require(len(attention.layers) == len(interface.layers), "some attention is not rewritten")
        for choice, group, nodes in attention.layers:
            require(choice.cache_settings.update == "inplace", "the cache is not updated in place")
            require(not choice.encoding, "the cache is in int8")
            written = tuple(nodes[0].inputs[1:3])
            if choice.form != "gqa":
                written = tuple(map(find_scatter_update, written))
            for site, node in zip(choice.sites, nodes, strict=True):
                specs[node] = AttentionSpec(
                    node.inputs[0],
                    written if node is nodes[0] else (),
                    group,
                    2 * keys_in_group[group],
                    choice.layer.tensors[0].dtype,
                    site.heads,
                    site.kv_heads,
                    site.head_size,
                    site.scale,
                    site.visibility.window or 0,
                    site.softcap,
                )
            keys_in_group[group] += 1
    except PatternMismatchError as reason:
        return Lowering(why_not=str(reason))
    hidden = find_hidden(editor, logits) if hidden_role else None
    editor.graph.sort()
    return lower_decoder(graph_file, editor.feeds, specs, logits, hidden)


def _why_uncaptured(
    editor: Editor, choices: list[AttentionChoice], capabilities: Capabilities
) -> str:
    if not capabilities.capturable_operators:
        return f"{capabilities.name} has no graph capture"
    for choice in choices:
        if not choice.is_rewritten_in_place:
            return f"layer {choice.layer.index} is not rewritten in place"
    if any(feed.role == "tokens_to_come" for feed in editor.feeds):
        return "the graph chooses its rotary table by the sequence's length"
    if any(feed.role == "attention_mask" for feed in editor.feeds):
        return "the graph reads the attention mask, which grows with every token"
    return replay.why_not_capturable(editor.graph, capabilities)
