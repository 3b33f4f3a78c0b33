"""Rewrites each layer's attention nodes into the implementation that choice.py selected."""

from dataclasses import dataclass, field

import onnx_ir as ir

from genloop_models.capabilities import Capabilities
from genloop_models.graph.preflight import faults
from genloop_models.planning.analysis.interface import CacheLayer
from genloop_models.planning.analysis.sites import AttentionSite
from genloop_models.planning.rewrite.attention.choice import AttentionChoice, cache_styles
from genloop_models.planning.rewrite.attention.gqa import HOISTED, hoist_rotary, write_gqa
from genloop_models.planning.rewrite.attention.int8 import Int8Rows, Rotations
from genloop_models.planning.rewrite.attention.masked import MaskedAttention, write_masked
from genloop_models.planning.rewrite.editor import Editor
from genloop_models.planning.rewrite.speed.prologue import Prologues


@dataclass
class RewrittenAttention:
    """A record of the nodes and outputs that the attention rewrite added, for later rewrites."""

    aliased_outputs: list[tuple[str, str]] = field(default_factory=list)
    reads: list[MaskedAttention] = field(default_factory=list)  # The masked form's stand-ins.
    # The attention nodes of KV-shared layers, in every form but the masked one.
    readers: set[ir.Node] = field(default_factory=set)
    # For each cache in the GQA or masked form: its choice, its group's number and its new nodes.
    nodes: list[tuple[AttentionChoice, int, list[ir.Node]]] = field(default_factory=list)


def rewrite_attention(
    editor: Editor, choices: list[AttentionChoice], target: Capabilities
) -> RewrittenAttention:
    done = RewrittenAttention()
    sliced: dict[tuple[ir.Value | None, int], ir.Value] = {}
    rotations: Rotations = {}
    styles = cache_styles(choices)
    for choice in choices:
        layer, sites, group = choice.layer, choice.sites, styles.index(choice.style)
        if choice.form == "sliced":
            _slice_masks(editor, layer, sites, group, sliced)
        if choice.form in ("exported", "sliced"):
            done.readers |= {site.node for site in sites[1:] if not site.is_gqa}
            continue
        owner, encoding = sites[0], choice.encoding
        is_rotated = encoding is not None and encoding.rotation is not None
        for past in layer.past:
            past.shape = ir.Shape(["batch", owner.kv_heads, f"rows_{group}", owner.head_size])
            past.type = ir.TensorType(ir.DataType.INT8) if encoding else past.type
        # With no window and no sharing, cache rows are positions, so GQA can still apply RoPE.
        is_simple = choice.form == "gqa" and len(sites) == 1 and not choice.style.window
        # But a Hadamard rotation must come after RoPE, and a RoPE threshold shifts the positions.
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
        if choice.form == "gqa":
            nodes, aliased_outputs = write_gqa(editor, layer, sites, group, keeps_rotary, int8)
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


def absorb_prologues(editor: Editor, attention: RewrittenAttention) -> None:
    """Fuse the norms and RoPE of Q and K into GroupQueryAttention nodes, where possible."""
    prologues = Prologues(editor)
    for choice, group, nodes in attention.nodes:
        if choice.form == "gqa" and choice.style.update == "inplace" and not choice.encoding:
            for site, node in zip(choice.sites, nodes, strict=True):
                if absorbed := prologues.absorb(node, site.head_size, group):
                    kept = [done for done in site.rewrites if done != HOISTED]
                    site.rewrites[:] = [kept[0], absorbed, *kept[1:]]


def _slice_masks(
    editor: Editor,
    layer: CacheLayer,
    sites: list[AttentionSite],
    group: int,
    sliced: dict[tuple[ir.Value | None, int], ir.Value],
) -> None:
    """Slice each `Attention` node's mask to the most recent keys, for a sliding-window cache.

    The cache can then drop the tokens outside the window. `group` is the cache's index in
    `Plan.groups`. `sliced` memoises the sliced masks, so that layers can share a mask.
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
