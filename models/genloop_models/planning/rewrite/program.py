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
from genloop_models.graph.follow import DTYPE_NAMES, UnprovedError, require
from genloop_models.graph.shapes import declare_shapes
from genloop_models.planning.analysis.interface import Interface
from genloop_models.planning.lowering.attention import CacheUse
from genloop_models.planning.lowering.graphs import lower_decoder
from genloop_models.planning.plan import GraphOutput, OutputRole, Program
from genloop_models.planning.rewrite.attention.choice import AttentionChoice
from genloop_models.planning.rewrite.attention.forms import (
    RewrittenAttention,
    absorb_prologues,
    rewrite_attention,
)
from genloop_models.planning.rewrite.attention.masked import expand_reads, new_rows
from genloop_models.planning.rewrite.decoder import DecoderGraph
from genloop_models.planning.rewrite.editor import Editor
from genloop_models.planning.rewrite.outputs import add_candidates, expose_hidden, find_hidden
from genloop_models.planning.rewrite.providers import replay
from genloop_models.planning.rewrite.speed import fusions, heads, rows, transposes
from genloop_models.planning.rewrite.speed.embedding import merge_embedding
from genloop_models.planning.rewrite.speed.projections import merge_projections
from genloop_models.planning.step_program import NOT_ASKED, Lowering


class Rewritten(NamedTuple):
    """The outcome of rewriting a decoder graph."""

    program: Program
    notes: list[str]  # Descriptions of the rewrites that belong to no single layer.
    lowering: Lowering


def exported_program(interface: Interface) -> Program:
    """Describe how to call a graph that is run with no rewrites."""
    dtype = DTYPE_NAMES[interface.logits.dtype or ir.DataType.FLOAT]
    return Program(
        feeds=tuple(interface.feeds),
        outputs=(GraphOutput(str(interface.logits.name), "logits", dtype),),
        logit_rows=interface.logit_rows,
        tokens=interface.tokens,
        why_uncaptured="the graph runs as it was exported",
    )


def rewrite_program(
    decoder: DecoderGraph,
    merged_weights: Path | None = None,
    lowers: bool = False,
    only_prompts: bool = False,
) -> Rewritten:
    """Apply all the rewrites to a decoder graph, in place.

    `merged_weights` is the file to write merged projection weights to. If no file is given,
    projections are not merged.

    If `lowers` is true, the graph is also translated into a `StepProgram` for genloop's fused
    kernels. `only_prompts` is true if those kernels will run decode, leaving this graph only
    prefill.
    """
    if all(choice.form == "exported" for choice in decoder.choices):
        lowering = Lowering(why_not="the graph runs as it was exported")
        return Rewritten(exported_program(decoder.interface), [], lowering)
    decoder.stack_rotary_tables()
    file, interface, target = decoder.file, decoder.interface, decoder.options.target
    hidden_role = decoder.hidden_role
    editor, program = Editor(file.model, interface.feeds), exported_program(interface)
    presents = [present for layer in interface.layers for present in layer.present]
    presents += [state.present for state in interface.states]
    for output in list(editor.graph.outputs):
        if output is not interface.logits and output not in presents:
            editor.graph.outputs.remove(output)
    declare_shapes(editor.graph)
    attention = rewrite_attention(editor, decoder.choices, target)
    notes = []
    if target.merges_embedding and (embedding := decoder.load_embedding()):
        try:
            merge_embedding(editor, file, embedding, decoder.package, target)
            notes.append("embedding graph merged")
        except UnprovedError as reason:
            notes.append(f"embedding graph left apart, because {reason}")

    counts = {"norms fused": fusions.fuse_norms(editor)}
    if interface.states:
        counts["norms fused"] += fusions.fuse_unit_norms(editor)
    exported = program.output("logits")
    logits = next(value for value in editor.graph.outputs if value.name == exported.name)
    # Lowering comes here, because the later rewrites only suit the graph to onnxruntime's kernels.
    lowering = NOT_ASKED
    if lowers:
        lowering = _lower(editor, file, interface, attention, logits, hidden_role)
    if target.attention_prologue:
        absorb_prologues(editor, attention)
    if target.joins_residual_norms:
        counts["residual sums joined to their norms"] = fusions.join_residual_norms(editor)
    if exported.dtype != "float32":
        # The device casts a large vocabulary's logits to float32 much faster than NumPy does.
        wide = editor.op("Cast", logits, to=int(ir.DataType.FLOAT))
        wide.type = ir.TensorType(ir.DataType.FLOAT)
        editor.replace(logits, wide)
        logits = wide
    editor.tidy()
    trimmed, hidden = set[ir.Node](), []
    if program.logit_rows == "all":
        if hidden_role == "every_hidden":  # Rows are then dropped only after the final norm.
            hidden = expose_hidden(editor, logits, hidden_role)
            editor.tidy()
        trimmed = rows.drop_unwanted_rows(editor, logits, attention.readers)
    counts["nodes run on the wanted rows only"] = len(trimmed)
    if target.pads_steps:
        rows.end_at_wanted_row(editor, attention.readers & trimmed)
    only_prompts |= lowering.program is not None
    score_heads = expand_reads(editor, attention.reads, trimmed, target, only_prompts)
    if hidden_role == "hidden":
        hidden = expose_hidden(editor, logits)
    notes += ["hidden state given out for a drafter"] * len(hidden)
    # Merged weights would be a second copy, beside those that a step program reads.
    if merged_weights and target.merged_projection_bytes and not lowering.program:
        with suppress(OSError):  # A full or read-only cache costs speed only.
            counts["projections merged"] = merge_projections(
                editor, file, merged_weights, target.merged_projection_bytes
            )
    if target.transposed_matmul:
        counts["weights read without a transposed copy"] = transposes.read_by_fused_matmul(editor)
    if target.transposed_gemm:
        counts["weights read without a transposed copy"] = transposes.read_by_gemm(editor)
    if target.saves_launches:
        fusions.feed_float_positions(editor)
        counts["layers' heads normalised and rotated together"] = heads.join_heads(editor)
    if target.doubles_norms:
        counts["norms on the quicker kernel"] = fusions.double_norms(editor)
    if target.captured_operators:
        counts["uneven splits sliced"] = replay.slice_uneven_splits(editor)
    if target.widest_split:
        counts["slices joined into splits"] = fusions.join_slices(editor, target.widest_split)
    outputs = [replace(exported, dtype="float32"), *hidden]
    if target.candidates:
        outputs += add_candidates(editor, logits, target.candidates)
        notes.append("the likeliest tokens found in the graph")
    editor.tidy()

    why_uncaptured = _why_uncaptured(editor, decoder.choices, target)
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
    return Rewritten(program, notes, lowering)


def _lower(
    editor: Editor,
    file: GraphFile,
    interface: Interface,
    attention: RewrittenAttention,
    logits: ir.Value,
    hidden_role: OutputRole | None,
) -> Lowering:
    """Translate the decoder graph into a `StepProgram` for genloop's fused kernels.

    The result holds the program, or the reason why translation failed. `hidden_role` is the kind of
    hidden-state output that a draft model needs, if any.
    """
    uses, keys_in_group = {}, Counter[int]()
    try:
        require(not interface.states, "the model has recurrent state")
        require(hidden_role != "every_hidden", "the model has an MTP head")
        require(len(attention.nodes) == len(interface.layers), "some attention is not rewritten")
        for choice, group, nodes in attention.nodes:
            require(choice.style.update == "inplace", "the cache is not updated in place")
            require(not choice.encoding, "the cache is in int8")
            is_gqa, (_, keys, values, *_) = choice.form == "gqa", nodes[0].inputs
            written = (keys, values) if is_gqa else (new_rows(keys), new_rows(values))
            for site, node in zip(choice.sites, nodes, strict=True):
                uses[node] = CacheUse(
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
    except UnprovedError as reason:
        return Lowering(why_not=str(reason))
    hidden = find_hidden(editor, logits) if hidden_role else None
    editor.graph.sort()
    return lower_decoder(file, editor.feeds, uses, logits, hidden)


def _why_uncaptured(editor: Editor, choices: list[AttentionChoice], target: Capabilities) -> str:
    if not target.captured_operators:
        return f"{target.name} has no graph capture"
    for choice in choices:
        if not choice.is_rewritten_in_place:
            return f"layer {choice.layer.index} is not rewritten in place"
    if any(feed.role == "tokens_to_come" for feed in editor.feeds):
        return "the graph chooses its rotary table by the sequence's length"
    if any(feed.role == "attention_mask" for feed in editor.feeds):
        return "the graph reads the attention mask, which grows with every token"
    return replay.why_not_replayed(editor.graph, target)
