"""Rewrites each layer's attention nodes into the implementation that choice.py selected."""

from dataclasses import dataclass, field

import onnx_ir as ir

from genloop_models.capabilities import Capabilities
from genloop_models.graph.preflight import find_node_problems
from genloop_models.planning.analysis.interface import CacheLayer
from genloop_models.planning.analysis.sites import AttentionSite
from genloop_models.planning.rewrite.attention.choice import (
    AttentionChoice,
    distinct_cache_settings,
)
from genloop_models.planning.rewrite.attention.gqa import (
    ROPE_HOISTED_NOTE,
    hoist_rotary,
    rewrite_as_gqa,
)
from genloop_models.planning.rewrite.attention.int8 import KvQuantiser, RotationMatrices
from genloop_models.planning.rewrite.attention.masked import AttentionPlaceholder, rewrite_as_masked
from genloop_models.planning.rewrite.editor import Editor
from genloop_models.planning.rewrite.speed.prologue import QkNormRopeFuser


@dataclass
class RewrittenAttention:
    """A record of the nodes and graph outputs that `rewrite_attention` put into a decoder."""

    aliased_outputs: list[tuple[str, str]] = field(default_factory=list)
    placeholders: list[AttentionPlaceholder] = field(default_factory=list)
    # The attention nodes of KV-shared layers, in every form but the masked one.
    kv_shared_nodes: set[ir.Node] = field(default_factory=set)
    # For each cache in the GQA or masked form: its choice, its group's number and its new nodes.
    layers: list[tuple[AttentionChoice, int, list[ir.Node]]] = field(default_factory=list)


def rewrite_attention(
    editor: Editor, choices: list[AttentionChoice], capabilities: Capabilities
) -> RewrittenAttention:
    done = RewrittenAttention()
    sliced_masks: dict[tuple[ir.Value | None, int], ir.Value] = {}
    rotations: RotationMatrices = {}
    groups = distinct_cache_settings(choices)
    for choice in choices:
        layer, sites, group = choice.layer, choice.sites, groups.index(choice.cache_settings)
        if choice.form == "sliced":
            _slice_masks(editor, layer, sites, group, sliced_masks)
        if choice.form in ("exported", "sliced"):
            done.kv_shared_nodes |= {site.node for site in sites[1:] if not site.is_gqa}
            continue
        writer, encoding = sites[0], choice.encoding
        is_rotated = encoding is not None and encoding.rotation is not None
        for past in layer.past:
            past.shape = ir.Shape(["batch", writer.kv_heads, f"rows_{group}", writer.head_size])
            past.type = ir.TensorType(ir.DataType.INT8) if encoding else past.type
        # With no window and no sharing, cache rows are positions, so GQA can still apply RoPE.
        is_simple = choice.form == "gqa" and len(sites) == 1 and not choice.cache_settings.window
        # But a Hadamard rotation must come after RoPE, and a RoPE threshold shifts the positions.
        is_simple &= not any(feed.rope_threshold for feed in editor.feeds)
        is_simple &= writer.has_rotary and not is_rotated
        keeps_rotary = is_simple and not find_node_problems(writer.node, capabilities)
        if not keeps_rotary:
            for site in sites:
                hoist_rotary(editor, site, writes_cache=site is writer)
        int8 = None
        if encoding:
            int8 = KvQuantiser(editor, encoding, layer.tensors[0].activation_dtype, rotations)
            int8.rotate_inputs(sites)
        if choice.form == "gqa":
            nodes, aliases = rewrite_as_gqa(editor, layer, sites, group, keeps_rotary, int8)
            done.aliased_outputs += aliases
            done.kv_shared_nodes |= set(nodes[1:])
        else:
            added = rewrite_as_masked(editor, layer, sites, group, capabilities.cache_writer, int8)
            done.placeholders += added
            nodes = [placeholder.node for placeholder in added]
        done.layers.append((choice, group, nodes))
        if choice.cache_settings.window:
            for site in sites:
                site.rewrite_notes.append("window owned by the runtime")
    return done


def fuse_qk_norm_rope(editor: Editor, attention: RewrittenAttention) -> None:
    """Fuse the norms and RoPE of Q and K into GroupQueryAttention nodes, where possible."""
    fuser = QkNormRopeFuser(editor)
    for choice, group_index, nodes in attention.layers:
        if choice.form == "gqa" and choice.is_rewritten_in_place and not choice.encoding:
            for site, node in zip(choice.sites, nodes, strict=True):
                if absorbed := fuser.fuse(node, site.head_size, group_index):
                    kept = [done for done in site.rewrite_notes if done != ROPE_HOISTED_NOTE]
                    site.rewrite_notes[:] = [kept[0], absorbed, *kept[1:]]


def _slice_masks(
    editor: Editor,
    layer: CacheLayer,
    sites: list[AttentionSite],
    group_index: int,
    sliced_masks: dict[tuple[ir.Value | None, int], ir.Value],
) -> None:
    """Cut each `Attention` node's mask down to the keys that a sliding-window cache still holds.

    An exported mask has a column for every token so far, including those that the cache has
    dropped. `sliced_masks` memoises the results, so that layers can share them.
    """
    for site in sites:
        bias = site.node.inputs[3]
        if (bias, group_index) not in sliced_masks:
            rows = editor.op("Shape", layer.past[0], start=2, end=3)
            new = editor.op("Shape", bias, start=2, end=3)
            columns = editor.op("Shape", bias, start=3, end=4)
            first = editor.op("Sub", columns, editor.op("Add", rows, new))
            sliced = editor.op("Slice", bias, first, columns, editor.constant([3]))
            sliced.type = bias.type if bias else None
            sliced_masks[bias, group_index] = sliced
        site.node.replace_input_with(3, sliced_masks[bias, group_index])
        site.rewrite_notes.append("mask sliced to the window")
    # Clear the symbolic sizes, which would claim that this cache is as long as full attention's.
    changed = [*layer.past, *layer.present]
    for x in changed:
        changed += [n.outputs[0] for n in x.consumers() if n.op_type in ("Transpose", "Reshape")]
        if x.shape is not None:
            x.shape = ir.Shape([d if isinstance(d, int) else None for d in x.shape])
