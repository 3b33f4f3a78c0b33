"""Small graphs that AMD's provider gets wrong, each beside one like it that it gets right.

`python faults.py LIBRARY NAME` runs one, and prints "right", "wrong" or "rejected". It
needs a process of its own, because on the real provider some of them end it.
"""

import sys
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort

_SIZES = {"B": 2, "S": 3, "T": 5, "U": 1}


class Case(NamedTuple):
    text: str
    refusal: str = ""  # What the preflight must say. Empty where the provider computes it rightly.

    def model(self) -> onnx.ModelProto:
        header = '<ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1]>'
        return onnx.parser.parse_model(f"{header} g {self.text}")


def _reshape(source, target, result, refusal=""):
    return Case(
        f"(float[{source}] x) => (float[{result}] y) <int64[{target.count(',') + 1}] s = "
        f"{{{target}}}> {{ r = Reshape(x, s)  y = Neg(r) }}",
        refusal,
    )


def _expand(first, refusal=""):
    return Case(
        f"(float[B,1,S] x) => (float[B,S,S] y) {{ b = {first}  n = Shape<start=2>(x)"
        "  s = Concat<axis=0>(b, n, n)  y = Expand(x, s) }",
        refusal and f"Expand node .* {refusal}",
    )


def _attention(keys):
    return Case(
        f"(float[1,S,16] q, float[1,{keys},16] k, float[1,{keys},16] v, float[1,1,S,{keys}] m) => "
        "(float[1,S,16] y) { y = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v, m) }",
        "Attention node .* a K of another length than Q" if keys != "S" else "",
    )


def _sum(source, axes, result, refusal=""):
    keepdims = int(source.count(",") == result.count(","))
    return Case(
        f"(float[{source}] x) => (float[{result}] y) <int64[{axes.count(',') + 1}] a = "
        f"{{{axes}}}> {{ y = ReduceSum<keepdims={keepdims}>(x, a) }}",
        refusal and f"ReduceSum node .* {refusal}",
    )


def _slice(nodes, bounds, refusal=""):
    """Return a case that slices five rows, by bounds computed from a size of three."""
    numbers = (
        "int64[1] zero = {0}, int64[1] back = {-1}, int64[1] far = {-9999999999}, int64 at = {0}"
    )
    return Case(
        f"(float[T,4] x, float[S] z) => (float[?,4] y) <{numbers}> "
        f"{{ n = Shape(z)  {nodes}  r = Slice(x, {bounds})  y = Neg(r) }}",
        refusal and f"Slice node .* {refusal}",
    )


def _of_booleans(source, node, result, refusal=""):
    """Return a case that applies a node to booleans, whose type the graph does not declare."""
    return Case(
        f"(float[{source}] x) => (float[{result}] y) <float t = {{0}}, int64[1] a = {{1}}, "
        f"int64[1] e = {{3}}> {{ b = Less(t, x)  r = {node}  y = Cast<to=1>(r) }}",
        refusal,
    )


def _conv(nodes, refusal=""):
    return Case(
        f"(float[1,2,6,6] x, float[3,2,3,3] w) => (float[1,3,6,6] y) {{ {nodes} }}",
        refusal and f"Conv node .* {refusal}",
    )


_KERNEL = "kernel_shape=[3,3]"
_PAD = "p = Constant<value=int64[8] {0,0,2,1,0,0,0,1}>()  z = Pad(x, p)"
_UNEVEN = "more padding at one end"
_OTHER_AXES = "a choice of axes that does not follow"
_UNREAD, _UNFOLLOWED = "a result that nothing reads", "Reshape node .* does not follow from its"
_UNBOUNDED = "a length that does not follow"
_TOP = "<int64[1] k = {2}> { y, i = TopK(x, k) }"
_SPLIT = "{ a, b = Split<axis=1, num_outputs=2>(x)"
_PAIR, _WEIGHT = "(float[S,2] x, float[S,2] z) => (float[S,2] y)", "<float[2] w = {1, 2}>"
_NORM = "com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.001>(x, z, w)"

CASES = {
    "unread_indices": Case(f"(float[S,8] x) => (float[S,2] y) {_TOP}", f"TopK node .* {_UNREAD}"),
    "indices_as_output": Case(f"(float[S,8] x) => (float[S,2] y, int64[S,2] i) {_TOP}"),
    "unread_part": Case(
        f"(float[S,8] x) => (float[S,4] y) {_SPLIT}  y = Neg(a) }}", f"Split node .* {_UNREAD}"
    ),
    "both_parts": Case(f"(float[S,8] x) => (float[S,4] y) {_SPLIT}  y = Mul(a, b) }}"),
    "unread_node": Case(f"{_PAIR} {{ y = Add(x, z)  d = Neg(y) }}", f"Neg node .* {_UNREAD}"),
    "unread_constant": Case(f"{_PAIR} {_WEIGHT} {{ y = Add(x, z)  c = Abs(w)  d = Neg(c) }}"),
    "unread_identity": Case(f"{_PAIR} {{ y = Add(x, z)  d = Identity(z) }}"),
    "unread_input": Case(f"{_PAIR} {{ y = Neg(x) }}", "nothing reads the input z"),
    "unread_sum": Case(f"{_PAIR} {_WEIGHT} {{ y, , , s = {_NORM} }}", f"Skip.* {_UNREAD}"),
    "unread_sum_within": Case(f"{_PAIR} {_WEIGHT} {{ n, , , s = {_NORM}  y = Neg(n) }}"),
    "reshape_beside_batch": _reshape("B,4,S,T", "0,2,-1,0", "B,2,?,T", _UNFOLLOWED),
    "reshape_ambiguous": _reshape("B,4,S,8", "0,-1,8", "B,?,8", _UNFOLLOWED),
    "reshape_equal_axes": _reshape("B,S,8,8", "0,-1,8", "B,?,8", _UNFOLLOWED),
    "reshape_unequal_axes": _reshape("B,S,4,8", "0,-1,8", "B,?,8"),
    "reshape_into_heads": _reshape("B,S,32", "0,0,4,8", "B,S,4,8"),
    "reshape_last_two": _reshape("B,2,S,32", "0,0,-1,8", "B,2,?,8"),
    "expand_by_one": _expand("Constant<value=int64[1] {1}>()", "a 1 in its shape"),
    "expand_by_shape": _expand("Shape<end=1>(x)"),
    "slice_by_sizes": _slice("g = Gather(n, zero)  e = Add(g, back)", "zero, e, zero"),
    "slice_by_product": _slice("e = Mul(n, back)", "zero, e, zero"),
    "slice_by_idle_cast": _slice("e = Cast<to=7>(n)", "zero, e, zero"),
    "slice_by_negation": _slice("e = Neg(n)", "zero, e, zero", _UNBOUNDED),
    "slice_by_scalar": _slice(
        "g = Gather(n, at)  e = Unsqueeze(g, zero)", "zero, e, zero", _UNBOUNDED
    ),
    "slice_backwards": _slice("", "n, far, zero, back", _UNBOUNDED),
    "slice_by_fixed_shape": Case(
        "(float[S,4] x, float[2] z) => (float[?,4] y) <int64[1] a = {0}> "
        "{ n = Shape(z)  e = Neg(n)  r = Slice(x, a, e, a)  m = ReduceSum(z)  y = Add(r, m) }"
    ),
    "reversal": Case(
        "(float[T,4] x) => (float[T,4] y) <int64[1] a = {0}, int64[1] b = {-1}, "
        "int64[1] e = {-9999999999}> { r = Slice(x, b, e, a, b)  y = Neg(r) }"
    ),
    "fixed_slice_of_booleans": _of_booleans("S,8", "Slice(b, a, e, a)", "S,2"),
    "varying_slice_of_booleans": _of_booleans(
        "8,T", "Slice(b, a, e, a)", "8,?", "Slice .* of booleans"
    ),
    "gather_of_booleans": _of_booleans("T,8", "Gather(b, e)", "1,8", "Gather .* of type bool"),
    "cross_attention": _attention("T"),
    "self_attention": _attention("S"),
    "five_axes": Case(
        "(float[B,2,2,S,4] x, float[B,1,1,S,4] z) => (float[B,2,2,S,4] y) { y = Add(x, z) }",
        "Add node .* over four axes",
    ),
    "varying_broadcast": Case(
        "(float[2,U] x, float[2,S] z) => (float[2,S] y) { y = Add(x, z) }",
        "Add node .* two axes that both vary",
    ),
    "sum_of_square_rows": _sum("4,4", "1", "4", _OTHER_AXES),
    "sum_of_square_columns": _sum("4,4", "0", "4"),
    "sum_of_varying_columns": _sum("S,4", "0", "1,4", _OTHER_AXES),
    "sum_of_varying_rows": _sum("S,4", "1", "S"),
    "sum_of_axes_apart": _sum("2,3,4", "0,2", "1,3,1", _OTHER_AXES),
    "sum_before_varying_axis": _sum("B,1,S", "1", "B,S", "dropping an axis before one that varies"),
    "causal_conv": _conv(f"y = Conv<{_KERNEL}, pads=[2,1,0,1]>(x, w)", _UNEVEN),
    "conv_after_pad": _conv(f"{_PAD}  y = Conv<{_KERNEL}>(z, w)", _UNEVEN),
    "centred_conv": _conv(f"y = Conv<{_KERNEL}, pads=[1,1,1,1]>(x, w)"),
    "conv_padded_by_name": _conv(f'y = Conv<{_KERNEL}, auto_pad="SAME_UPPER">(x, w)', "auto_pad"),
    "conv_without_kernel_shape": _conv("y = Conv<pads=[1,1,1,1]>(x, w)", "kernel_shape"),
    "fixed_broadcast": Case("(float[2,1] x, float[2,S] z) => (float[2,S] y) { y = Add(x, z) }"),
}


def outcome(library: str, name: str) -> str:
    model, random = CASES[name].model(), np.random.default_rng(0)
    feeds = {
        value.name: random.standard_normal(
            [size.dim_value or _SIZES[size.dim_param] for size in value.type.tensor_type.shape.dim],
            np.float32,
        )
        for value in model.graph.input
    }
    content = model.SerializeToString()
    expected = ort.InferenceSession(content, providers=["CPUExecutionProvider"]).run(["y"], feeds)[
        0
    ]
    is_umbrella = "amdgpu" in library.replace("\\", "/").rpartition("/")[2].lower()
    provider = "AMDGPUExecutionProvider" if is_umbrella else "hipgpu"
    ort.register_execution_provider_library(provider, library)
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    devices = [device for device in ort.get_ep_devices() if device.ep_name == provider]
    options.add_provider_for_devices(devices[:1], {"profile": "hip"} if is_umbrella else {})
    print("started", flush=True)
    try:
        actual = ort.InferenceSession(content, options, enable_fallback=False).run(["y"], feeds)[0]
    except Exception:
        return "rejected"
    is_right = actual.shape == expected.shape and np.allclose(actual, expected, atol=1e-4)
    return "right" if is_right else "wrong"


if __name__ == "__main__":
    print(outcome(*sys.argv[1:]))
