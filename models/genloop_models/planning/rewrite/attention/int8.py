"""Adds the ONNX nodes that attention needs for an int8 KV cache.

Keys and values may be multiplied by a Hadamard rotation before rounding (see analysis/encoding.py).
Queries then get the same rotation, which leaves the scores unchanged, and attention's output gets
the inverse rotation.

GroupQueryAttention quantises and dequantises by itself, but attention built from MatMuls needs
extra nodes. To avoid scaling the whole cache, those nodes move the scales onto smaller tensors: the
scores are `(q * k_scale) @ K.T`, and the output is `(probabilities @ V) * v_scale`.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop_models.graph.patterns import DTYPES
from genloop_models.planning.analysis.encoding import Int8Encoding
from genloop_models.planning.analysis.sites import AttentionSite
from genloop_models.planning.rewrite.editor import Editor

GQA_INT8_ATTRIBUTES = {
    "k_quant_type": "PER_CHANNEL",
    "v_quant_type": "PER_CHANNEL",
    "kv_cache_bit_width": 8,
}

# The matrices that a graph's layers share, by head size, dtype and whether they are inverses.
RotationMatrices = dict[tuple[int, str, bool], ir.Value]


class KvQuantiser:
    """Adds the nodes that rotate, quantise and dequantise one layer's keys and values.

    Activations are shaped [batch, tokens, heads * head_size], and `dtype` is their float type.
    `rotations` memoises the rotation matrices, so that layers share them.
    """

    def __init__(
        self, editor: Editor, encoding: Int8Encoding, dtype: str, rotations: RotationMatrices
    ) -> None:
        self._editor, self._encoding = editor, encoding
        self._dtype, self._rotations = dtype, rotations
        self._key_scales, self._value_scales = encoding.scales()

    def rotate_inputs(self, sites: list[AttentionSite]) -> None:
        for site in sites:
            site.rewrite_notes += [] if self._encoding.rotation is None else ["Hadamard rotation"]
            site.query = self._rotate(site.query, site.heads)
            if site.key is not None and site.value is not None:
                site.key = self._rotate(site.key, site.kv_heads)
                site.value = self._rotate(site.value, site.kv_heads)

    def unrotate_output(self, attention_output: ir.Value, heads: int) -> ir.Value:
        return self._rotate(attention_output, heads, inverse=True)

    def scale_inputs(self) -> list[ir.Value]:
        """Return the constants for GroupQueryAttention's `k_scale` and `v_scale` inputs."""
        both = self._key_scales, self._value_scales
        return [self._editor.constant(scales[None, :, None], np.float32) for scales in both]

    # Only the masked form uses the next four methods.

    def quantise_new_kv(self, writer: AttentionSite) -> None:
        writer.key = self._quantise(writer.key, self._key_scales)
        writer.value = self._quantise(writer.value, self._value_scales)

    def as_floats(self, cache: ir.Value) -> ir.Value:
        return self._editor.op("Cast", cache, to=int(DTYPES[self._dtype]))

    def scaled_query(self, site: AttentionSite) -> ir.Value:
        return self._scale(site.query, self._key_scales, site.heads)

    def dequantise_output(self, attention_output: ir.Value, heads: int) -> ir.Value:
        return self.unrotate_output(self._scale(attention_output, self._value_scales, heads), heads)

    def _quantise(self, x: ir.Value | None, scales: NDArray[Any]) -> ir.Value:
        editor = self._editor
        wide = editor.op("Cast", x, to=int(ir.DataType.FLOAT))
        steps = editor.op("Round", editor.op("Div", wide, editor.constant(scales.ravel(), "f4")))
        clipped = editor.op("Clip", steps, *(editor.constant(end, "f4") for end in (-128, 127)))
        return editor.op("Cast", clipped, to=int(ir.DataType.INT8))

    def _scale(self, x: ir.Value, scales: NDArray[Any], heads: int) -> ir.Value:
        by_head = scales.repeat(heads // len(scales), axis=0).ravel()
        product = self._editor.op("Mul", x, self._editor.constant(by_head, self._dtype))
        return self._declare_shape(product, len(by_head))

    def _rotate(self, x: ir.Value, heads: int, inverse: bool = False) -> ir.Value:
        editor, rotation, size = self._editor, self._encoding.rotation, self._encoding.head_size
        if rotation is None:
            return x
        if (key := (size, self._dtype, inverse)) not in self._rotations:
            rows = np.ascontiguousarray(rotation.T) if inverse else rotation
            self._rotations[key] = editor.constant(rows, self._dtype)
        if x.shape is None:
            self._declare_shape(x, heads * size)
        by_head = self._declare_shape(editor.reshape(x, 0, 0, heads, size), heads, size)
        turned = editor.op("MatMul", by_head, self._rotations[key])
        self._declare_shape(turned, heads, size)
        return self._declare_shape(editor.reshape(turned, 0, 0, heads * size), heads * size)

    def _declare_shape(self, x: ir.Value, *sizes: int) -> ir.Value:
        """Annotate `x` with attention's float type and the shape [batch, tokens, *sizes]."""
        # `trim_to_logit_rows` runs later, and reads these shapes to see where it can drop tokens.
        x.type, x.shape = ir.TensorType(DTYPES[self._dtype]), ir.Shape([None, None, *sizes])
        return x
