"""Applying the chosen rewrites to one graph, in order."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from genloop_models.capabilities import Capabilities
from genloop_models.graph.file import GraphFile
from genloop_models.graph.follow import DTYPE_NAMES, UnprovedError, require
from genloop_models.graph.preflight import faults
from genloop_models.graph.shapes import declare_shapes
from genloop_models.planning.analysis.interface import Interface
from genloop_models.planning.lowering.attention import CacheUse
from genloop_models.planning.lowering.graphs import lower_decoder
from genloop_models.planning.plan import Output, OutputRole, Program
from genloop_models.planning.rewrite.attention.choice import Choice
from genloop_models.planning.rewrite.attention.gqa import HOISTED, hoist_rotary, write_fused
from genloop_models.planning.rewrite.attention.int8 import Int8Rows, Rotations
from genloop_models.planning.rewrite.attention.masked import (
    Read,
    expand_reads,
    new_rows,
    write_masked,
)
from genloop_models.planning.rewrite.attention.sliced import slice_masks
from genloop_models.planning.rewrite.editor import Editor
from genloop_models.planning.rewrite.outputs.candidates import add_candidates
from genloop_models.planning.rewrite.outputs.hidden import expose_hidden, find_hidden
from genloop_models.planning.rewrite.providers import gemm, recurrent, replay
from genloop_models.planning.rewrite.speed import fusions, heads, rows
from genloop_models.planning.rewrite.speed.embedding import Placeholders, merge_embedding
from genloop_models.planning.rewrite.speed.projections import merge_projections
from genloop_models.planning.rewrite.speed.prologue import Prologues
from genloop_models.planning.rewrite.speed.slices import join_slices
from genloop_models.planning.step_program import NOT_ASKED, Lowering


@dataclass
class _Attention:
    """What rewriting attention leaves for the rewrites after it."""

    aliased_outputs: list[tuple[str, str]] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)  # The masked form's placeholders.
    # The attention nodes of KV-shared layers, in every form but the masked one.
    readers: set[ir.Node] = field(default_factory=set)
    # For each layer in the fused or the masked form, the new node of each of its sites.
    nodes: list[tuple[Choice, int, list[ir.Node]]] = field(default_factory=list)


class Rewritten(NamedTuple):
    program: Program
    notes: list[str]  # Descriptions of the rewrites that belong to no single layer.
    lowering: Lowering


def exported_program(interface: Interface) -> Program:
    """The program of a graph that is run with no rewrites."""
    dtype = DTYPE_NAMES[interface.logits.dtype or ir.DataType.FLOAT]
    return Program(
        feeds=tuple(interface.feeds),
        outputs=(Output(str(interface.logits.name), "logits", dtype),),
        logit_rows=interface.logit_rows,
        tokens=interface.tokens,
        why_uncaptured="the graph runs as it was exported",
    )


def rewrite_program(
    file: GraphFile,
    interface: Interface,
    choices: list[tuple[Choice, int]],
    target: Capabilities,
    embedding: GraphFile | None,
    placeholders: Placeholders,
    merged_weights: Path | None,
    hidden_role: OutputRole | None,
    lowers: bool,
    only_prompts: bool,
) -> Rewritten:
    """Rewrite the graph in `file`. Each of `choices` is paired with its cache group's number.

    It reads `only_prompts` if another graph was lowered, and takes the short steps.
    """
    editor, program = Editor(file.model, interface.feeds), exported_program(interface)
    presents = [present for layer in interface.layers for present in layer.present]
    presents += [state.present for state in interface.states]
    for output in list(editor.graph.outputs):
        if output is not interface.logits and output not in presents:
            editor.graph.outputs.remove(output)
    declare_shapes(editor.graph)
    attention = _rewrite_attention(editor, choices, target)
    notes = []
    if embedding and target.merges_embedding:
        try:
            merge_embedding(editor, file, embedding, placeholders, target)
            notes.append("embedding graph merged")
        except UnprovedError as reason:
            notes.append(f"embedding graph left apart, because {reason}")

    counts = {"norms fused": fusions.fuse_norms(editor)}
    if interface.states:
        counts["norms fused"] += recurrent.fuse_unit_norms(editor)
    exported = program.output("logits")
    logits = next(value for value in editor.graph.outputs if value.name == exported.name)
    # The rewrites after this only suit the graph to onnxruntime's kernels.
    lowering = NOT_ASKED
    if lowers:
        lowering = _lower(editor, file, interface, attention, logits, hidden_role)
    if target.attention_prologue:
        _absorb_prologues(editor, attention)
    if target.joins_residual_norms:
        counts["residual sums joined to their norms"] = fusions.join_residual_norms(editor)
    if exported.dtype != "float32":
        # The device casts a large vocabulary's logits to float32 much faster than NumPy does.
        wide = editor.op("Cast", logits, to=int(ir.DataType.FLOAT))
        wide.type = ir.TensorType(ir.DataType.FLOAT)
        editor.replace(logits, wide)
        logits = wide
    editor.tidy()
    narrowed, hidden = set[ir.Node](), []
    if program.logit_rows == "all":
        if hidden_role == "every_hidden":  # Rows are then dropped only after the final norm.
            hidden = expose_hidden(editor, logits, hidden_role)
            editor.tidy()
        narrowed = rows.narrow(editor, logits, attention.readers)
    counts["nodes run on the wanted rows only"] = len(narrowed)
    if target.pads_steps:
        rows.end_at_wanted_row(editor, attention.readers & narrowed)
    only_prompts |= lowering.program is not None
    score_heads = expand_reads(editor, attention.reads, narrowed, target, only_prompts)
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
        counts["weights read without a transposed copy"] = fusions.read_weights_transposed(editor)
    if target.transposed_gemm:
        counts["weights read without a transposed copy"] = gemm.read_transposed(editor)
    if target.saves_launches:
        fusions.feed_float_positions(editor)
        counts["layers' heads normalised and rotated together"] = heads.join_heads(editor)
    if target.doubles_norms:
        counts["norms on the quicker kernel"] = fusions.double_norms(editor)
    if target.captured_operators:
        counts["uneven splits sliced"] = replay.slice_uneven_splits(editor)
    if target.widest_split:
        counts["slices joined into splits"] = join_slices(editor, target.widest_split)
    outputs = [replace(exported, dtype="float32"), *hidden]
    if target.candidates:
        outputs += add_candidates(editor, logits, target.candidates)
        notes.append("the likeliest tokens found in the graph")
    editor.tidy()

    why_uncaptured = _why_uncaptured(editor, [choice for choice, _ in choices], target)
    program = replace(
        program,
        feeds=tuple(editor.feeds),
        outputs=tuple(outputs),
        logit_rows="wanted" if narrowed else program.logit_rows,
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
    attention: _Attention,
    logits: ir.Value,
    hidden_role: OutputRole | None,
) -> Lowering:
    uses, keys_in_group = {}, Counter[int]()
    try:
        require(not interface.states, "the model has recurrent state")
        require(hidden_role != "every_hidden", "the model has an MTP head")
        require(len(attention.nodes) == len(interface.layers), "some attention is not rewritten")
        for choice, group, nodes in attention.nodes:
            require(choice.style.update == "inplace", "the cache is not updated in place")
            require(not choice.encoding, "the cache is in int8")
            is_fused, (_, keys, values, *_) = choice.form == "fused", nodes[0].inputs
            written = (keys, values) if is_fused else (new_rows(keys), new_rows(values))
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


def _absorb_prologues(editor: Editor, attention: _Attention) -> None:
    prologues = Prologues(editor)
    for choice, group, nodes in attention.nodes:
        if choice.form == "fused" and choice.style.update == "inplace" and not choice.encoding:
            for site, node in zip(choice.sites, nodes, strict=True):
                if absorbed := prologues.absorb(node, site.head_size, group):
                    kept = [done for done in site.rewrites if done != HOISTED]
                    site.rewrites[:] = [kept[0], absorbed, *kept[1:]]


def _rewrite_attention(
    editor: Editor, choices: list[tuple[Choice, int]], target: Capabilities
) -> _Attention:
    done = _Attention()
    sliced: dict[tuple[ir.Value | None, int], ir.Value] = {}
    rotations: Rotations = {}
    for choice, group in choices:
        layer, sites = choice.layer, choice.sites
        if choice.form == "sliced":
            slice_masks(editor, layer, sites, group, sliced)
        if choice.form in ("exported", "sliced"):
            done.readers |= {site.node for site in sites[1:] if not site.is_fused}
            continue
        owner, encoding = sites[0], choice.encoding
        is_rotated = encoding is not None and encoding.rotation is not None
        for past in layer.past:
            past.shape = ir.Shape(["batch", owner.kv_heads, f"rows_{group}", owner.head_size])
            past.type = ir.TensorType(ir.DataType.INT8) if encoding else past.type
        # With no window and no sharing, rows are positions, so the node can still rotate by itself.
        is_simple = choice.form == "fused" and len(sites) == 1 and not choice.style.window
        # But a Hadamard rotation must come after the rotary one, and a switch moves positions.
        is_simple &= not any(feed.rope_threshold for feed in editor.feeds)
        keeps_rotary = (
            is_simple and owner.has_rotary and not (is_rotated or faults(owner.node, target))
        )
        if not keeps_rotary:
            for site in sites:
                hoist_rotary(editor, site, owns=site is owner)
        int8 = None
        if encoding:
            int8 = Int8Rows(editor, encoding, layer.tensors[0].activation_dtype, rotations)
            int8.rotate_inputs(sites)
        if choice.form == "fused":
            nodes, aliased_outputs = write_fused(editor, layer, sites, group, keeps_rotary, int8)
            done.aliased_outputs += aliased_outputs
            done.readers |= set(nodes[1:])
        else:
            reads = write_masked(editor, layer, sites, group, target.cache_writer, int8)
            done.reads += reads
            nodes = [read.node for read in reads]
        done.nodes.append((choice, group, nodes))
        if choice.style.window:
            for site in sites:
                site.rewrites.append("window owned by the runtime")
    return done


def _why_uncaptured(editor: Editor, choices: list[Choice], target: Capabilities) -> str:
    if not target.captured_operators:
        return f"{target.name} has no graph capture"
    for choice in choices:
        if choice.form not in ("fused", "masked") or choice.style.update != "inplace":
            return f"layer {choice.layer.index} is not rewritten in place"
    if any(feed.role == "tokens_to_come" for feed in editor.feeds):
        return "the graph chooses its rotary table by the sequence's length"
    if any(feed.role == "attention_mask" for feed in editor.feeds):
        return "the graph reads the attention mask, which grows with every token"
    return replay.why_not_replayed(editor.graph, target)
