"""onnxruntime-genai's text generation interface: `import genloop.compat.genai as og`."""

from typing import TYPE_CHECKING, Any

from genloop.compat.genai.config import Config, Model, is_provider_available, plugin_paths
from genloop.compat.genai.generator import Generator, GeneratorParams
from genloop.compat.genai.logs import set_log_callback, set_log_options
from genloop.compat.genai.tokenizer import Tokenizer, TokenizerStream
from genloop.compat.genai.unsupported import NotSupportedError, unsupported_stub

__version__ = "0.18.0"  # The release whose interface this follows.
__all__ = [
    "Config",
    "Generator",
    "GeneratorParams",
    "Model",
    "NotSupportedError",
    "Tokenizer",
    "TokenizerStream",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "is_cuda_available",
    "is_dml_available",
    "is_openvino_available",
    "is_qnn_available",
    "is_webgpu_available",
    "register_execution_provider_library",
    "set_log_callback",
    "set_log_options",
]


def register_execution_provider_library(name: str, path: str) -> None:
    plugin_paths[name.lower().removesuffix("executionprovider")] = path


def enable_telemetry_events() -> None:
    """Do nothing, since genloop has no telemetry."""


def disable_telemetry_events() -> None:
    """Do nothing, since genloop has no telemetry."""


def is_cuda_available() -> bool:
    return is_provider_available("cuda")


def is_webgpu_available() -> bool:
    return is_provider_available("webgpu")


def is_dml_available() -> bool:
    return is_provider_available("dml")


def is_openvino_available() -> bool:
    return is_provider_available("openvino")


def is_qnn_available() -> bool:
    return is_provider_available("qnn")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        return unsupported_stub(name)
