"""Builds the recurrent and convolution layers, which keep a fixed-size state instead of a KV cache.

Apart from their projections, these layers always compute in float32. The state of a delta-rule
layer sums thousands of small updates, which 16-bit floats would round away. Also, the CPU provider
has only float32 kernels for these layers.
"""

from dataclasses import replace

import numpy as np

from genloop_models.convert.graphs.blocks import TransformerBuilder
from genloop_models.convert.graphs.graph import BATCH
from genloop_models.convert.matrix import stack_rows
from genloop_models.families.architecture import Architecture, DeltaNet, ShortConv
from genloop_models.graph import layers
from genloop_models.graph.builder import Value
from genloop_models.graph.layers import activate
from genloop_models.graph.patterns import CAUSAL_CONV, LINEAR_ATTENTION

_L2_NORM_EPSILON = 1e-6


def build_recurrence(
    graph: TransformerBuilder, model: Architecture, x: Value, layer_index: int
) -> Value:
    recurrence = model.layers[layer_index].recurrence
    if isinstance(recurrence, ShortConv):
        return _short_conv(graph, x, layer_index, model.hidden_size, recurrence)
    assert recurrence is not None
    return _delta_net(graph, x, layer_index, model, recurrence)


def _short_conv(
    graph: TransformerBuilder, x: Value, layer_index: int, width: int, conv: ShortConv
) -> Value:
    name = f"layers.{layer_index}.conv"
    projected = graph.linear(x, width, {f"{name}.in_proj": 3 * width}, conv.bias)
    before, after, signal = graph.split(graph.cast(projected, np.float32), [width] * 3)
    gated = graph.op("Mul", before, signal)
    sizes = width, conv.kernel_size
    mixed = _convolve(graph, gated, layer_index, f"{name}.conv", sizes, conv.bias, "none")
    gated = graph.op("Mul", after, mixed)
    return graph.linear(gated, width, {f"{name}.out_proj": width}, conv.bias)


def _delta_net(
    graph: TransformerBuilder, x: Value, layer_index: int, model: Architecture, net: DeltaNet
) -> Value:
    name = f"layers.{layer_index}.linear_attn"
    width, channels = model.hidden_size, sum(net.qkv_widths)

    def project(part: str, size: int) -> Value:
        # Several matrices read this norm, so none of them may be balanced against it.
        y = graph.linear(x, width, {f"{name}.{part}": size}, balance=False)
        return graph.cast(y, np.float32)

    joined = project("in_proj_qkv", channels)
    sizes = channels, net.kernel_size
    mixed = _convolve(graph, joined, layer_index, f"{name}.conv1d", sizes, False, "silu")
    queries, keys, values = graph.split(mixed, net.qkv_widths)
    shape = BATCH, net.value_heads, net.key_size, net.value_size
    read, present = graph.multi_output_op(
        2,
        LINEAR_ATTENTION,
        *(_l2_normalize(graph, heads, net) for heads in (queries, keys)),
        values,
        graph.input(f"past.{layer_index}.recurrent", np.float32, shape),
        *_decay_and_rate(graph, x, name, width, net.value_heads),
        q_num_heads=net.key_heads,
        kv_num_heads=net.value_heads,
        update_rule="gated_delta",
        scale=net.key_size**-0.5,
    )
    graph.output(f"present.{layer_index}.recurrent", present, shape)
    gate = project("in_proj_z", net.qkv_widths[2])
    # Unlike the model's other norms, this one adds no `norm_offset` to its weight.
    weight = _vector(graph, f"{name}.norm.weight", net.value_size)
    if graph.recipe.fused_gates:
        y = graph.op(layers.GATED_NORM, read, weight, gate, epsilon=model.norm_epsilon)
    else:
        heads, size = net.value_heads, net.value_size
        y = layers.norm_heads(graph, read, weight, heads, size, model.norm_epsilon)
        y = graph.op("Mul", y, activate(graph, gate, "silu"))
    return graph.linear(y, net.qkv_widths[2], {f"{name}.out_proj": width})


def _convolve(
    graph: TransformerBuilder,
    x: Value,
    layer_index: int,
    name: str,
    channels_and_kernel: tuple[int, int],
    bias: bool,
    activation: str,
) -> Value:
    """Apply the causal depthwise convolution `name`, keeping its state between forward passes."""
    channels, kernel = channels_and_kernel
    weight = graph.weight_file.declare_tensor(f"{name}.weight", channels, 1, kernel)
    shape = BATCH, channels, kernel - 1
    mixed, present = graph.multi_output_op(
        2,
        CAUSAL_CONV,
        graph.op("Transpose", x, perm=[0, 2, 1]),
        graph.float_initializer(weight, np.float32, channels, 1, kernel),
        _vector(graph, f"{name}.bias", channels) if bias else None,
        graph.input(f"past.{layer_index}.conv", np.float32, shape),
        activation=activation,
    )
    graph.output(f"present.{layer_index}.conv", present, shape)
    return graph.op("Transpose", mixed, perm=[0, 2, 1])


def _l2_normalize(graph: TransformerBuilder, x: Value, net: DeltaNet) -> Value:
    """Scale each query or key head in `x` to unit length."""
    size = net.key_size
    # An RMS norm gives vectors of length sqrt(size), so its weight divides that out.
    weight = graph.constant(np.full(size, size**-0.5), np.float32)
    return layers.norm_heads(graph, x, weight, net.key_heads, size, _L2_NORM_EPSILON / size)


def _decay_and_rate(
    graph: TransformerBuilder, x: Value, name: str, width: int, num_heads: int
) -> list[Value]:
    """Return the gated delta rule's two gates for each head: the decay and the update rate.

    The projections that compute them are small, so they stay in float32.
    """
    declare = graph.weight_file.declare_tensor
    parts = [declare(f"{name}.in_proj_{part}.weight", num_heads, width) for part in "ab"]
    both = graph.float_matmul(graph.cast(x, np.float32), stack_rows(f"{name}.in_proj_a+b", parts))
    forgets, learns = graph.split(both, [num_heads, num_heads])
    logarithm = declare(f"{name}.A_log", num_heads)
    negated = replace(logarithm, read=lambda *rows: -np.exp(logarithm.read(*rows)))
    bias = _vector(graph, f"{name}.dt_bias", num_heads)
    scale = graph.float_initializer(negated, np.float32, num_heads)
    if graph.recipe.fused_gates:
        return graph.multi_output_op(2, layers.DECAY_GATE, forgets, bias, scale, learns)
    return [layers.decay_gate(graph, forgets, bias, scale), graph.op("Sigmoid", learns)]


def _vector(graph: TransformerBuilder, name: str, size: int) -> Value:
    return graph.float_initializer(graph.weight_file.declare_tensor(name, size), np.float32, size)
