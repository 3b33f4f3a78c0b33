"""Finds each KV cache's attention nodes, and checks that no other node uses the cache."""

from dataclasses import dataclass, field, replace

import onnx_ir as ir

from genloop_models.graph.patterns import (
    GQA,
    GQA_HEAD_SINK,
    GQA_LENGTHS,
    GQA_PAST_KEYS,
    GQA_POSITIONS,
    GQA_ROPE_TABLES,
    GQA_SCALES,
    PatternMismatchError,
    attribute,
    constant_list,
    dims,
    has_no_tokens,
    input_of,
    match_producer,
    operator,
    require,
    trace_through,
)
from genloop_models.planning.analysis.interface import CacheLayer, DecoderInterface
from genloop_models.planning.analysis.masks import Visibility, is_last_position, read_visibility

_GQA_ATTRIBUTES = {
    "num_heads",
    "kv_num_heads",
    "scale",
    "softcap",
    "local_window_size",
    "do_rotary",
    "rotary_interleaved",
    "sliding_window_cache",
    "smooth_softmax",
    "k_quant_type",
    "v_quant_type",
    "kv_cache_bit_width",
}
_ATTENTION_ATTRIBUTES = {"q_num_heads", "kv_num_heads", "scale", "softcap", "is_causal"}


@dataclass(eq=False)
class AttentionSite:
    """One attention node of the exported graph, with its head counts, scale and mask.

    The node either writes its own KV cache or, in a KV-shared layer, only reads another layer's.
    """

    node: ir.Node
    visibility: Visibility
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    softcap: float
    query: ir.Value
    # The step's new keys and values. They are None in a KV-shared layer, and also where `query`
    # holds all of Q, K and V (GroupQueryAttention's packed QKV).
    key: ir.Value | None
    value: ir.Value | None
    rewrite_notes: list[str] = field(default_factory=list)  # Descriptions that `inspect` shows.

    @property
    def is_gqa(self) -> bool:
        return operator(self.node) == GQA

    @property
    def has_rotary(self) -> bool:
        return self.is_gqa and attribute(self.node, "do_rotary", 0) == 1

    @property
    def head_sink(self) -> ir.Value | None:
        return input_of(self.node, GQA_HEAD_SINK) if self.is_gqa else None

    @property
    def int8_scales(self) -> list[ir.Value | None]:
        """The node's `k_scale` and `v_scale` inputs. Both are None unless the KV cache is int8."""
        return [input_of(self.node, position) for position in GQA_SCALES]

    @property
    def has_plain_softmax(self) -> bool:
        return self.head_sink is None and attribute(self.node, "smooth_softmax", 0) != 1


def find_attention_sites(layer: CacheLayer, interface: DecoderInterface) -> list[AttentionSite]:
    """Return the attention nodes that use a layer's KV cache.

    The node that writes the cache comes first. Raise PatternMismatchError if the layer's past or
    present tensors have any use that is not recognised.
    """
    require(not layer.tensors[0].combined, "its keys and values are one tensor")
    is_int8 = "int8" in {tensor.dtype for tensor in layer.tensors}
    gqa = match_producer(layer.present[0], GQA)
    require(gqa or not is_int8, "it quantises its cache by other nodes")
    if match_producer(layer.present[0], "TensorScatter"):
        return [_static_site(layer, interface)]
    writer = match_producer(layer.present[0], GQA, "Attention")
    if writer is None:
        raise PatternMismatchError("attention is not an Attention or GroupQueryAttention node")
    first = GQA_PAST_KEYS if operator(writer) == GQA else 4
    for offset in (0, 1):
        uses = [tuple(use) for use in layer.past[offset].uses()]
        require(uses == [(writer, first + offset)], "its past is also read outside attention")
    require(tuple(writer.outputs[1:3]) == layer.present, "its keys and values come from two nodes")
    key, value = layer.tensors
    require(key.head_size == value.head_size, "its keys and values differ in head size")
    if operator(writer) == GQA:
        readers = _kv_shared_nodes(layer, [list(present.consumers()) for present in layer.present])
        return [_gqa_site(node, layer, interface, node is writer) for node in (writer, *readers)]
    readers = _kv_shared_nodes(layer, [_flattened_consumers(present) for present in layer.present])
    return [_attention_site(node, layer, interface, node is writer) for node in (writer, *readers)]


def _kv_shared_nodes(layer: CacheLayer, consumers: list[list[ir.Node]]) -> list[ir.Node]:
    require(set(consumers[0]) == set(consumers[1]), "its present is also read outside attention")
    require(all(n.graph is layer.past[0].graph for n in consumers[0]), "it is read in a subgraph")
    return consumers[0]


def _flattened_consumers(present: ir.Value) -> list[ir.Node]:
    """Return the nodes that read the KV cache output `present` through a Transpose and a Reshape.

    Those two nodes flatten the heads, giving [batch, tokens, heads * head_size]. Raise
    PatternMismatchError if `present` has any other consumer.
    """
    consumers: list[ir.Node] = []
    for transpose in present.consumers():
        is_transpose = transpose.op_type == "Transpose"
        swaps_heads = is_transpose and list(attribute(transpose, "perm", [])) == [0, 2, 1, 3]
        require(swaps_heads, "its present is also read outside attention")
        for reshape in transpose.outputs[0].consumers():
            shape = constant_list(input_of(reshape, 1)) or []
            flattens = reshape.op_type == "Reshape" and len(shape) == 3 and shape[:2] == [0, 0]
            require(flattens, "its present is also read outside attention")
            consumers += reshape.outputs[0].consumers()
    return consumers


def _site(
    node: ir.Node, layer: CacheLayer, visibility: Visibility, known_attributes: set[str]
) -> AttentionSite:
    unknown = ", ".join(sorted(set(node.attributes) - known_attributes))
    require(not unknown, f"its attention has attributes that genloop does not rewrite: {unknown}")
    extra_outputs = [output for output in node.outputs[3:] if output.name]
    require(not extra_outputs, "its attention scores are an output")
    heads = attribute(node, "num_heads") or attribute(node, "q_num_heads")
    kv_heads, query = attribute(node, "kv_num_heads"), node.inputs[0]
    if not (heads and kv_heads and query is not None and len(dims(query) or "BSH") == 3):
        raise PatternMismatchError("its queries are not shaped [batch, tokens, heads * head_size]")
    tensor = layer.tensors[0]
    head_size = tensor.head_size // kv_heads if tensor.flat else tensor.head_size
    require(heads % kv_heads == 0 and (tensor.flat or tensor.heads == kv_heads), "its heads differ")
    scale, softcap = attribute(node, "scale") or head_size**-0.5, attribute(node, "softcap", 0.0)
    return AttentionSite(
        node, visibility, heads, kv_heads, head_size, scale, softcap, query, None, None
    )


def _gqa_site(
    node: ir.Node, layer: CacheLayer, interface: DecoderInterface, writes_cache: bool
) -> AttentionSite:
    require(operator(node) == GQA, "its present is also read outside attention")
    window = attribute(node, "local_window_size", -1)
    site = _site(node, layer, Visibility(True, window if window > 0 else None), _GQA_ATTRIBUTES)
    require(window != 0, "its window is empty")
    require(is_last_position(node.inputs[GQA_LENGTHS], interface), "its lengths are not the mask's")
    extras = [i for i, value in enumerate(node.inputs) if i > GQA_POSITIONS and value is not None]
    known = {GQA_HEAD_SINK, *GQA_SCALES}
    require(set(extras) <= known, "its attention takes a bias or norm weights")
    for letter, scale, tensor in zip("kv", site.int8_scales, layer.tensors, strict=True):
        is_quantised = attribute(node, f"{letter}_quant_type", "NONE") != "NONE"
        agree = is_quantised == (scale is not None) == (tensor.dtype == "int8")
        require(agree and tensor.dtype == layer.tensors[0].dtype, "its cache is partly quantised")
    positions = input_of(node, GQA_POSITIONS)
    require(positions in (None, interface.inputs.get("position_ids")), "it has its own positions")
    if site.has_rotary:
        table = dims(input_of(node, GQA_ROPE_TABLES[0])) or ()
        require(len(table) == 2 and table[1] > 0, "its rotary table has no declared shape")
    if writes_cache:
        return replace(site, key=node.inputs[1], value=node.inputs[2])
    require(tuple(node.inputs[3:5]) == layer.present, "it reads two caches")
    writer_scales = [input_of(layer.present[0].producer(), i) for i in GQA_SCALES]
    require(site.int8_scales == writer_scales, "its readers' scales differ")
    require(all(map(has_no_tokens, node.inputs[1:3])), "a second node appends to it")
    require(not any(output.uses() for output in node.outputs[1:]), "a reader's present is used")
    return site


def _attention_site(
    node: ir.Node, layer: CacheLayer, interface: DecoderInterface, writes_cache: bool
) -> AttentionSite:
    require(operator(node) == "Attention", "its present is also read outside attention")
    bias, is_causal = input_of(node, 3), attribute(node, "is_causal", 0) == 1
    visibility = Visibility() if bias is None else read_visibility(bias, interface)
    if is_causal:
        # Without a past, the operator would align the queries with the oldest keys.
        require(writes_cache and visibility.images == "causal", "is_causal contradicts its mask")
        visibility = replace(visibility, causal=True)
    require(visibility.causal and input_of(node, 6) is None, "its attention is not causal")
    site = _site(node, layer, visibility, _ATTENTION_ATTRIBUTES)
    if writes_cache:
        return replace(site, key=node.inputs[1], value=node.inputs[2])
    sources = tuple(trace_through(value, "Reshape", "Transpose") for value in node.inputs[1:3])
    require(sources == layer.present and input_of(node, 4) is None, "it reads two caches")
    return site


def _static_site(layer: CacheLayer, interface: DecoderInterface) -> AttentionSite:
    """Describe the `Attention` node that reads a fixed-size cache written by TensorScatter."""
    writes = [match_producer(present, "TensorScatter") for present in layer.present]
    for write, past in zip(writes, layer.past, strict=True):
        require(write and list(past.consumers()) == [write], "its past is also read elsewhere")
        assert write is not None
        mode, axis = attribute(write, "mode", "linear"), attribute(write, "axis", -2)
        appends = mode == "linear" and axis in (1, -2)
        index = input_of(write, 2)
        require(appends and layer.tensors[0].flat, "it is not written row after row")
        is_usual = index is not None and index is interface.inputs.get("write_indices")
        require(is_usual, "its write index is not the usual input")
    readers = _kv_shared_nodes(layer, [list(present.consumers()) for present in layer.present])
    require(len(readers) == 1 and operator(readers[0]) == "Attention", "it has several readers")
    node, length = readers[0], interface.inputs.get("nonpad_kv_seqlen")
    is_plain = tuple(node.inputs[1:]) == (*layer.present, None, None, None, length)
    require(is_plain and attribute(node, "is_causal") == 1, "its attention is not plainly causal")
    site = _site(node, layer, Visibility(causal=True), _ATTENTION_ATTRIBUTES)
    return replace(site, key=input_of(writes[0], 1), value=input_of(writes[1], 1))
