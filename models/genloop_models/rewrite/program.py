"""Applying the chosen rewrites to one graph, in order."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from genloop_models.capabilities import Capabilities
from genloop_models.graph.editor import Editor
from genloop_models.graph.file import GraphFile
from genloop_models.graph.follow import DTYPE_NAMES, GQA, attribute, input_of, numbers, operator
from genloop_models.graph.interface import Interface
from genloop_models.graph.preflight import faults
from genloop_models.plan import Program
from genloop_models.rewrite import fusions, rows
from genloop_models.rewrite.choice import Choice
from genloop_models.rewrite.fused import hoist_rotary, write_fused
from genloop_models.rewrite.masked import Read, expand_reads, write_masked
from genloop_models.rewrite.packing import pack_projections
from genloop_models.rewrite.sliced import slice_masks


def exported_program(interface: Interface) -> Program:
    dtype = DTYPE_NAMES[interface.logits.dtype or ir.DataType.FLOAT]
    name = str(interface.logits.name)
    return Program(tuple(interface.feeds), name, dtype, interface.logit_rows, interface.tokens)


def rewrite_program(
    file: GraphFile,
    interface: Interface,
    choices: list[tuple[Choice, int]],
    target: Capabilities,
    packed_weights: Path | None,
) -> tuple[Program, list[str]]:
    """Each choice comes with its group. Also returns the rewrites that are not tied to a layer."""
    editor, program = Editor(file.model, interface.feeds), exported_program(interface)
    presents = [present for layer in interface.layers for present in layer.present]
    for output in list(editor.graph.outputs):
        if output is not interface.logits and output not in presents:
            editor.graph.outputs.remove(output)
    echoes, reads = _rewrite_attention(editor, choices, target)

    counts = {"norms fused": fusions.fuse_norms(editor)}
    if target.joins_residual_norms:
        counts["residual sums joined to their norms"] = fusions.join_residual_norms(editor)
    logits = next(value for value in editor.graph.outputs if value.name == program.logits)
    if program.logits_dtype != "float32":
        # The device widens 262,144 logits far sooner than NumPy does.
        wide = editor.op("Cast", logits, to=int(ir.DataType.FLOAT))
        wide.type = ir.TensorType(ir.DataType.FLOAT)
        editor.replace(logits, wide)
        logits = wide
    narrowed = rows.narrow(editor, logits) if program.logit_rows == "all" else set()
    counts["nodes run on the wanted rows only"] = len(narrowed)
    expand_reads(editor, reads, narrowed, target.transposed_matmul)
    if packed_weights and target.packed_bytes:
        with suppress(OSError):  # A full or read-only cache costs speed only.
            counts["projections packed"] = pack_projections(
                editor, file, packed_weights, target.packed_bytes
            )
    if target.transposed_matmul:
        counts["weights read without a transposed copy"] = fusions.read_weights_transposed(editor)
    editor.tidy()

    whole = [c.sites[0].heads for c, _ in choices if c.form == "masked" and not c.style.window]
    in_place = all(
        c.form in ("fused", "masked") and c.style.update == "inplace" for c, _ in choices
    )
    return replace(
        program,
        feeds=tuple(editor.feeds),
        logits_dtype="float32",
        logit_rows="wanted" if narrowed else program.logit_rows,
        echoes=tuple(echoes),
        capturable=in_place and all(_replays(node, target) for node in editor.graph),
        score_heads=max(whole, default=0),
    ), [f"{count} {what}" for what, count in counts.items() if count]


def _rewrite_attention(
    editor: Editor, choices: list[tuple[Choice, int]], target: Capabilities
) -> tuple[list[tuple[str, str]], list[Read]]:
    echoes, reads = [], []
    sliced: dict[tuple[ir.Value | None, int], ir.Value] = {}
    for choice, group in choices:
        layer, sites, owner = choice.layer, choice.sites, choice.sites[:1]
        if choice.form == "sliced":
            slice_masks(editor, layer, sites, group, sliced)
        if choice.form in ("exported", "sliced"):
            continue
        for past in layer.past:
            past.shape = ir.Shape(["batch", owner[0].kv_heads, f"rows_{group}", owner[0].head_size])
        is_simple = choice.form == "fused" and sites == owner and not choice.style.window
        keeps_rotary = is_simple and owner[0].has_rotary and not faults(owner[0].node, target)
        for site in [] if keeps_rotary else sites:
            hoist_rotary(editor, site, owns=site is owner[0])
        if choice.form == "fused":
            echoes += write_fused(editor, layer, sites, group, keeps_rotary)
        else:
            reads += write_masked(editor, layer, sites, group, target.cache_writer)
        for site in sites if choice.style.window else []:
            site.rewrites.append("window owned by the runtime")
    return echoes, reads


def _replays(node: ir.Node, target: Capabilities) -> bool:
    """Whether a captured graph repeats the node: it must not copy tables from host memory."""
    if operator(node) == GQA and attribute(node, "local_window_size", -1) > 0:
        return target.captured_windows and GQA in target.captured_operators
    if node.op_type == "Concat" and node.outputs[0].dtype != ir.DataType.INT64:
        return False  # Shapes are joined on the host, and do not change between replays.
    if node.op_type == "Split":
        sizes = numbers(input_of(node, 1)) or []
        if len(set(sizes)) != 1 and not (len(sizes) == 3 and attribute(node, "axis") == -1):
            return False
    return operator(node) in target.captured_operators
