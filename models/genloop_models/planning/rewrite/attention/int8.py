"""Adds the ONNX nodes that attention needs for an int8 KV cache.

analysis/encoding.py defines the cache's format, which may include a Hadamard rotation. Rotating Q
and K alike leaves their dot products unchanged, and V's rotation is undone on attention's output.

GroupQueryAttention scales and rounds by itself. Attention that is built from MatMuls, in masked.py
or in a draft model, casts the cache to floats. It applies K's scale to the queries and V's scale to
the output, since those are smaller than the cache.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop_models.graph.follow import DTYPES
from genloop_models.planning.analysis.encoding import Encoding
from genloop_models.planning.analysis.sites import AttentionSite
from genloop_models.planning.rewrite.editor import Editor

GQA_ATTRIBUTES = {
    "k_quant_type": "PER_CHANNEL",
    "v_quant_type": "PER_CHANNEL",
    "kv_cache_bit_width": 8,
}

Rotations = dict[tuple[int, str, bool], ir.Value]  # The matrices that a graph's layers share.


class Int8Rows:
    """Adds the nodes that rotate, quantise and dequantise one layer's keys and values.

    Its methods take and return values shaped [batch, tokens, heads * head_size].
    """

    def __init__(self, editor: Editor, encoding: Encoding, dtype: str, shared: Rotations) -> None:
        self._editor, self._encoding, self._dtype, self._shared = editor, encoding, dtype, shared
        self._key_scales, self._value_scales = encoding.scales()

    def rotate_inputs(self, sites: list[AttentionSite]) -> None:
        for site in sites:
            site.rewrites += [] if self._encoding.rotation is None else ["Hadamard rotation"]
            site.query = self._rotated(site.query, site.heads)
            if site.key is not None and site.value is not None:
                site.key = self._rotated(site.key, site.kv_heads)
                site.value = self._rotated(site.value, site.kv_heads)

    def unrotated(self, mixed: ir.Value, heads: int) -> ir.Value:
        return self._rotated(mixed, heads, inverse=True)

    def scale_inputs(self) -> list[ir.Value]:
        """Return the constants for GroupQueryAttention's `k_scale` and `v_scale` inputs."""
        both = self._key_scales, self._value_scales
        return [self._editor.constant(scales[None, :, None], np.float32) for scales in both]

    # Only the masked form uses the next four methods.

    def round_new_rows(self, owner: AttentionSite) -> None:
        owner.key = self._rounded(owner.key, self._key_scales)
        owner.value = self._rounded(owner.value, self._value_scales)

    def as_floats(self, cache: ir.Value) -> ir.Value:
        return self._editor.op("Cast", cache, to=int(DTYPES[self._dtype]))

    def scaled_query(self, site: AttentionSite) -> ir.Value:
        return self._scaled(site.query, self._key_scales, site.heads)

    def decoded(self, mixed: ir.Value, heads: int) -> ir.Value:
        return self.unrotated(self._scaled(mixed, self._value_scales, heads), heads)

    def _rounded(self, x: ir.Value | None, scales: NDArray[Any]) -> ir.Value:
        editor = self._editor
        wide = editor.op("Cast", x, to=int(ir.DataType.FLOAT))
        steps = editor.op("Round", editor.op("Div", wide, editor.constant(scales.ravel(), "f4")))
        clipped = editor.op("Clip", steps, *(editor.constant(end, "f4") for end in (-128, 127)))
        return editor.op("Cast", clipped, to=int(ir.DataType.INT8))

    def _scaled(self, x: ir.Value, scales: NDArray[Any], heads: int) -> ir.Value:
        by_head = scales.repeat(heads // len(scales), axis=0).ravel()
        product = self._editor.op("Mul", x, self._editor.constant(by_head, self._dtype))
        return self._declared(product, len(by_head))

    def _rotated(self, x: ir.Value, heads: int, inverse: bool = False) -> ir.Value:
        editor, rotation, size = self._editor, self._encoding.rotation, self._encoding.head_size
        if rotation is None:
            return x
        if (key := (size, self._dtype, inverse)) not in self._shared:
            rows = np.ascontiguousarray(rotation.T) if inverse else rotation
            self._shared[key] = editor.constant(rows, self._dtype)
        if x.shape is None:
            self._declared(x, heads * size)
        by_head = self._declared(editor.reshape(x, 0, 0, heads, size), heads, size)
        turned = self._declared(editor.op("MatMul", by_head, self._shared[key]), heads, size)
        return self._declared(editor.reshape(turned, 0, 0, heads * size), heads * size)

    def _declared(self, x: ir.Value, *sizes: int) -> ir.Value:
        """Declare `x` to have attention's float type and the shape [batch, tokens, *sizes].

        speed/rows.py needs that shape to drop unwanted tokens. Return `x`.
        """
        x.type, x.shape = ir.TensorType(DTYPES[self._dtype]), ir.Shape([None, None, *sizes])
        return x
