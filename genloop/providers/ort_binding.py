"""Binds raw device addresses to an onnxruntime session, through onnxruntime's private API.

The public API loses a device's vendor id, without which onnxruntime cannot find memory on an AMD
GPU. No other module uses the private API.
"""

from typing import Any

import onnxruntime as ort

from genloop_models.errors import ProviderError


def raw_binding(binding: ort.IOBinding) -> Any:
    """Return the C++ object behind an IOBinding.

    Its `bind_input` and `bind_output` each take `(name, raw device, ONNX type, shape, address)`.
    """
    raw = _get_private(binding, "_iobinding")
    _get_private(raw, "bind_input")
    _get_private(raw, "bind_output")
    return raw


def raw_device(kind: str, index: int, vendor: int) -> Any:
    return _get_private(ort.OrtDevice.make(kind, index, vendor), "_get_c_device")()


def _get_private(obj: object, name: str) -> Any:
    try:
        return getattr(obj, name)
    except AttributeError:
        raise ProviderError(
            f"onnxruntime {ort.__version__} has no {type(obj).__name__}.{name}, which genloop "
            "needs to bind its cache. Upgrade genloop, or install onnxruntime 1.27 to 1.32."
        ) from None
