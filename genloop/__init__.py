"""Text generation with ONNX decoder models.

The KV cache is updated in place, and a sliding-window layer's cache is bounded by its window. The
public interface is the names in `__all__`, and the module `genloop.compat.genai`.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from genloop.results import Chunk, Result, Score, Timings, TokenLogprob, ToolCall, Usage
from genloop_models.errors import (
    ArgumentError,
    BusyError,
    GenloopError,
    GenloopWarning,
    ModelError,
    OutOfMemoryError,
    ProviderError,
    TooLongError,
)

if TYPE_CHECKING:
    from genloop.api.chat import Chat
    from genloop.api.generator import Generator
    from genloop.api.keywords import GenerationOptions
    from genloop.api.model import Model, generate, load, stream
    from genloop.api.streams import AsyncStream, Stream
    from genloop_kv import CacheStats

__version__ = "0.2.0"
__all__ = [
    "DEFAULT_MODEL",
    "ArgumentError",
    "AsyncStream",
    "BusyError",
    "CacheStats",
    "Chat",
    "Chunk",
    "GenerationOptions",
    "Generator",
    "GenloopError",
    "GenloopWarning",
    "Model",
    "ModelError",
    "OutOfMemoryError",
    "ProviderError",
    "Result",
    "Score",
    "Stream",
    "Timings",
    "TokenLogprob",
    "TooLongError",
    "ToolCall",
    "Usage",
    "generate",
    "load",
    "stream",
]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Importing onnxruntime would otherwise start a telemetry thread, and a forked child would then hang
# at exit, waiting for that thread.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# These names are imported on first use, so that the CLI starts without NumPy or onnxruntime.
_LAZY_IMPORTS = {
    "AsyncStream": "genloop.api.streams",
    "CacheStats": "genloop_kv",
    "Chat": "genloop.api.chat",
    "GenerationOptions": "genloop.api.keywords",
    "Generator": "genloop.api.generator",
    "Model": "genloop.api.model",
    "Stream": "genloop.api.streams",
    "generate": "genloop.api.model",
    "load": "genloop.api.model",
    "stream": "genloop.api.model",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_IMPORTS:
            raise AttributeError(f"module 'genloop' has no attribute {name!r}")
        return getattr(import_module(_LAZY_IMPORTS[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
