"""Conversions between float32 and the types in which tensors are stored.

onnxruntime's Python interface takes no bfloat16 arrays, so their raw bits are held as uint16.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == np.uint16:  # bfloat16 is the upper half of a float32.
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def to_storage_dtype(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Convert to a C-contiguous array of `dtype`. For "bfloat16", return raw bits as uint16."""
    if dtype != "bfloat16":
        return values.astype(dtype, order="C", copy=False)
    import ml_dtypes  # Imported late, since it adds a second or two to a model's load.

    return as_float32(values).astype(ml_dtypes.bfloat16, order="C").view(np.uint16)
