"""Raises descriptive errors for the onnxruntime-genai features that genloop lacks."""

from typing import Any, NoReturn

from genloop_models.errors import GenloopError, ModelError

_NAMES_BY_FEATURE = {
    "adapters": "Adapters set_active_adapter",
    "audio": "Audios StreamingProcessor create_streaming_processor",
    "the multimodal processor (pass images to genloop.Model.generate)": """Images
        MultiModalProcessor NamedTensors create_multimodal_processor set_inputs""",
    "the batching engine (use genloop.Model.generate_batch)": """Engine Request RequestOptions
        TurnOptions EngineEvent EngineEventBuffer EngineEventFlags EngineErrorCode
        EngineCapabilities FinishReason TurnUsage""",
    "its speculative decoding (use genloop's speculate option)": """MtpGenerator
        set_speculative_options get_speculative_options get_speculative_stats""",
    "access to a graph's tensors": """Tensor get_input set_model_input
        set_hidden_states snapshot_state""",
    "models held in memory": "add_model_data remove_model_data from_package_ep",
    "choosing a device by its hardware ids": " ".join(
        f"{verb}_decoder_provider_options_hardware_{what}"
        for verb in ("set", "clear")
        for what in ("device_id", "device_type", "vendor_id")
    ),
    "process-wide settings": """get_current_gpu_device_id set_current_gpu_device_id
        unregister_execution_provider_library""",
}
_FEATURE_OF = {n: feature for feature, names in _NAMES_BY_FEATURE.items() for n in names.split()}


class NotSupportedError(GenloopError, NotImplementedError):
    """A script used a feature of onnxruntime-genai that genloop does not have."""


class ModelNotSupportedError(NotSupportedError, ModelError):
    """The model is of a kind that genloop cannot run."""


def raise_unsupported(usage: str, missing_feature: str) -> NoReturn:
    raise NotSupportedError(
        f"{usage} needs {missing_feature}, which genloop.compat.genai does not support."
    )


def unsupported_stub(name: str) -> Any:
    """Return a stand-in for an onnxruntime-genai class or function that genloop lacks.

    The stand-in raises `NotSupportedError` only when it is called. A script that merely mentions
    the name, as in a type annotation, still runs.
    """
    if name not in _FEATURE_OF:
        raise AttributeError(name)

    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise_unsupported(name, _FEATURE_OF[name])

    return type(name, (), dict.fromkeys(("__new__", "open", "open_bytes"), staticmethod(refuse)))


class PartlySupported:
    """The base of the onnxruntime-genai classes that genloop implements only in part.

    Calling a method that the class lacks raises `NotSupportedError`.
    """

    def __getattr__(self, name: str) -> Any:
        return unsupported_stub(name)
