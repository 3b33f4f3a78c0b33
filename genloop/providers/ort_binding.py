"""Binds raw device addresses to an onnxruntime session, through onnxruntime's private API.

To find memory on an AMD GPU, onnxruntime needs the device's vendor id, which the public binding API
does not pass on. All of genloop's use of the private API is in this module.
"""

from typing import Any

import onnxruntime as ort

from genloop_models.errors import ProviderError


def raw_binding(binding: ort.IOBinding) -> Any:
    """Return the C++ object behind an IOBinding.

    That object's `bind_input` and `bind_output` methods take `(name, device, ONNX type, shape,
    address)`, where `device` comes from `raw_device`.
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
